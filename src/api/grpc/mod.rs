//! RateLimitService, gRPC health and reflection.
