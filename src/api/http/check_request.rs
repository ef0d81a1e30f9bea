//! The JSON body that `/v1/check` and `/v1/usage` share.

use super::capped::Capped;
use super::proto_json::Integer;
use super::{HttpError, parse};
use crate::limiter::{InvalidRequest, Limiter, MAX_ENTRIES, Rejection};
use crate::rules::{Domain, Entry, RuleSet};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct CheckRequest {
    tenant_id: Option<String>,
    route_id: Option<String>,
    entries: Option<Capped<JsonEntry, MAX_ENTRIES>>,
    domain: Option<String>,
    pub cost: Option<Integer<u64>>,
    pub rule_version: Option<Integer<u64>>,
    pub request_id: Option<String>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "an entry with a key and a value")]
struct JsonEntry {
    key: String,
    value: String,
}

impl CheckRequest {
    pub fn parse(limiter: &Limiter, body: &[u8]) -> Result<CheckRequest, HttpError> {
        parse(limiter, body, r#"{"tenant_id": "acme", "route_id": "/login", "cost": 1}"#)
    }

    /// The domain and the entries of the one descriptor that the body names. The limiter counts a mistake.
    pub fn descriptor<'a>(
        &'a self,
        limiter: &Limiter,
        rules: &'a RuleSet,
    ) -> Result<(&'a Domain, Vec<Entry<'a>>), HttpError> {
        let domain = rules.choose_domain(self.domain.as_deref()).map_err(HttpError::bad_request);
        let descriptor = domain.and_then(|domain| Ok((domain, self.entries(domain)?)));
        descriptor.inspect_err(|_| limiter.reject(Rejection::Invalid))
    }

    fn entries<'a>(&'a self, domain: &'a Domain) -> Result<Vec<Entry<'a>>, HttpError> {
        let entry = |key: &'a String, value: &'a String| Entry { key: key.as_bytes(), value: value.as_bytes() };
        match (&self.tenant_id, &self.route_id, &self.entries) {
            (Some(tenant), route, None) => {
                let route = route.as_ref().map(|route| entry(&domain.route_key, route));
                Ok([entry(&domain.tenant_key, tenant)].into_iter().chain(route).collect())
            }
            (None, _, None) => Err(HttpError::bad_request("missing field `tenant_id`; send it, or `entries`")),
            (None, None, Some(Capped(entries))) => match entries.len() {
                0 => Err(HttpError::bad_request("`entries` must not be empty")),
                1..=MAX_ENTRIES => Ok(entries.iter().map(|it| entry(&it.key, &it.value)).collect()),
                _ => Err(InvalidRequest::TooManyEntries.into()),
            },
            _ => Err(HttpError::bad_request("`entries` takes the place of `tenant_id` and `route_id`; send only one")),
        }
    }
}
