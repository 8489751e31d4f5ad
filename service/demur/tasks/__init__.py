"""What a bundle can be asked to do. Each task is a package that implements `protocol.Task`."""
