"""The client of TF Serving's gRPC and REST APIs."""
