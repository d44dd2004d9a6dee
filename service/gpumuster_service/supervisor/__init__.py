"""The process that starts Ray and the service, starts them again after a crash, and leaves none of them behind."""
