//! `/v1/check`, `/json`, `/healthcheck` and `/metrics`.
