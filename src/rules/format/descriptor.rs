//! Reads the items of `descriptors`.

use ipnet::IpNet;

use super::hints::Place;
use super::reader::Reader;
use super::types::{Descriptor, Enforce};
use super::yaml::{Field, Yaml};
use crate::bucket::MAX_COUNT;
use crate::rules::matcher::{is_wildcard, parse_network};
use crate::rules::tree::MAX_DEPTH;

impl Reader<'_> {
    pub fn descriptors(&mut self, field: &Field<'_>, depth: usize) -> Vec<Descriptor> {
        let items = self.list(field).unwrap_or_default();
        if depth > MAX_DEPTH && !items.is_empty() {
            let message = format!("`descriptors` are nested more than {MAX_DEPTH} deep");
            self.error(field.line, message, "each level matches one entry of a descriptor; send fewer");
            return Vec::new();
        }
        items.iter().filter_map(|item| self.descriptor(item, depth)).collect()
    }

    fn descriptor(&mut self, yaml: &Yaml<'_>, depth: usize) -> Option<Descriptor> {
        let mut node = Descriptor { line: self.line(yaml.line), ..Descriptor::default() };
        for field in self.mapping(yaml, Place::Descriptor, "- key: NAME")? {
            match &*field.name {
                "key" => node.key = self.name(field).unwrap_or_default(),
                "limits" => node.limits = self.limits(field),
                "rate_limit" => node.rate_limit = self.rate_limit(field),
                "cost" => node.cost = self.number(field, 0..=MAX_COUNT),
                "on_failure" => node.on_failure = self.variant(field),
                "keyed" => node.keyed = self.flag(field),
                "share_threshold" => node.share_threshold = self.flag(field) == Some(true),
                "redact" => node.redact = self.flag(field) == Some(true),
                "shadow_mode" => node.shadow_mode = self.flag(field) == Some(true),
                "enforce" => node.enforce = self.enforce(field),
                "quota_mode" => node.quota_mode = self.flag(field) == Some(true),
                "metadata" => node.metadata = self.metadata(field),
                "detailed_metric" => node.detailed_metric = self.flag(field) == Some(true),
                "value_to_metric" => node.value_to_metric = self.flag(field) == Some(true),
                "descriptors" => node.descriptors = self.descriptors(field, depth + 1),
                _ => {
                    let errors = self.findings.error_count();
                    self.matcher_field(field, &mut node);
                    node.unclear |= self.findings.error_count() > errors;
                }
            }
        }
        self.check_matcher(&mut node, yaml.line);
        self.check_rollout(&node, yaml.line);
        Some(node)
    }

    fn matcher_field(&mut self, field: &Field<'_>, node: &mut Descriptor) {
        match &*field.name {
            "value" => node.value = self.scalar(field).map(String::from),
            // Read as absent, an empty one of these would match everything.
            "values" | "regex" | "cidr" if is_empty(&field.value) => {
                self.invalid::<()>(field, "fill it in, or remove it to match every value");
            }
            "values" => node.values = self.texts(field),
            "regex" => node.regex = self.scalar(field).map(String::from),
            "cidr" => node.cidr = self.networks(field),
            _ => self.unknown(field, Place::Descriptor),
        }
    }

    fn networks(&mut self, field: &Field<'_>) -> Option<Vec<IpNet>> {
        let items = if field.value.text().is_some() { std::slice::from_ref(&field.value) } else { self.list(field)? };
        let network = |item: &Yaml<'_>| {
            let text = item.text().unwrap_or_default();
            let network = parse_network(text);
            if network.is_none() {
                let hint = "write 10.0.0.0/8, 2001:db8::/32 or one address; put several in [ ]";
                self.error(item.line, format!("`{text}` is not an address range"), hint);
            }
            network
        };
        Some(items.iter().filter_map(network).collect())
    }

    fn check_matcher(&mut self, node: &mut Descriptor, line: usize) {
        let lists = [node.values.is_some(), node.regex.is_some(), node.cidr.is_some()];
        let matchers = lists.into_iter().filter(|&given| given).count() + usize::from(node.value.is_some());
        let has_several_values = lists.contains(&true) || node.value.as_deref().is_some_and(is_wildcard);
        let (message, hint) = if node.unclear {
            return;
        } else if node.key.is_empty() {
            ("`key` is missing or empty", "add `key:` with the descriptor_key that Envoy sends")
        } else if is_wildcard(&node.key) {
            ("a `key` cannot contain `*`", "keys match exactly; wildcards go in `value`")
        } else if matchers > 1 {
            ("a node takes only one of `value`, `values`, `regex` and `cidr`", "make a node for each")
        } else if node.share_threshold && !has_several_values {
            ("`share_threshold` needs a wildcard, `values`, `regex` or `cidr`", "to pool every value, add `value: '*'`")
        } else {
            return;
        };
        node.unclear = true;
        self.error(line, message, hint);
    }

    fn check_rollout(&mut self, node: &Descriptor, line: usize) {
        let limits = node.limits.iter().flatten();
        let canaries = usize::from(node.enforce.is_some()) + usize::from(limits.clone().any(|l| l.enforce.is_some()));
        if node.shadow_mode && canaries > 0 || limits.clone().any(|limit| limit.shadow_mode && limit.enforce.is_some())
        {
            let hint = "remove `shadow_mode`: tenants that `enforce` does not choose stay in shadow";
            self.error(line, "`shadow_mode` and `enforce` contradict each other", hint);
        } else if canaries > 1 {
            self.error(line, "`enforce` is on both the node and one of its limits", "keep one of them");
        }
        let is_trial = node.shadow_mode || node.enforce.is_some();
        let has_own =
            node.limits.is_some() || node.rate_limit.is_some() || node.cost.is_some() || node.on_failure.is_some();
        if is_trial && !has_own && !node.descriptors.is_empty() {
            let message = "`shadow_mode` and `enforce` do not reach a node's children, so they do nothing here";
            self.warn(line, message, "put it on each node that has limits");
        }
    }

    pub fn enforce(&mut self, field: &Field<'_>) -> Option<Enforce> {
        let mut enforce = Enforce::default();
        for field in self.mapping(&field.value, Place::Enforce, "enforce: {percent: 10, tenants: [acme]}")? {
            match &*field.name {
                "percent" => enforce.percent = self.percent(field).unwrap_or_default(),
                "tenants" => enforce.tenants = self.texts(field).unwrap_or_default(),
                _ => self.unknown(field, Place::Enforce),
            }
        }
        Some(enforce)
    }

    fn percent(&mut self, field: &Field<'_>) -> Option<f64> {
        let percent = self.scalar(field)?.trim_end_matches('%').trim().parse().ok();
        let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
        percent.or_else(|| self.invalid(field, "write a number from 0 to 100"))
    }
}

fn is_empty(yaml: &Yaml<'_>) -> bool {
    yaml.is_null()
        || yaml.text() == Some("")
        || matches!(&yaml.value, super::yaml::Value::List(items) if items.is_empty())
}
