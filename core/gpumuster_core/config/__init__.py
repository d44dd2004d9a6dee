"""What a server is told and what it keeps: settings, its state folder, credentials and TLS."""
