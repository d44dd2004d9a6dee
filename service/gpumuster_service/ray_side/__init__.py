"""Everything in the service that touches Ray."""
