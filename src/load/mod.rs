//! A load generator for any RateLimitService.
