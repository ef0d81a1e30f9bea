//! Turns each report into text for people and an exit code for scripts.

use std::time::Duration;

use crate::cli::table::{printable, render};
use crate::fleet::{FanoutResult, KillSwitch, ReplicaReport};
use crate::operate::{BucketStatus, BucketsReport, DomainStatus, ModeReport, StatusReport, TopBucket, TopReport};
use crate::store::redis::NodeReport;

/// The exit code of a command that ran. 1 is a failure to run, and 2 a mistake in the arguments.
#[derive(Clone, Copy)]
pub enum CommandStatus {
    Fine = 0,
    NeedsAttention = 3,
    NoLimit = 4,
}

impl CommandStatus {
    fn attention_if(needed: bool) -> CommandStatus {
        if needed { CommandStatus::NeedsAttention } else { CommandStatus::Fine }
    }
}

/// How a command presents a report.
pub trait View {
    fn sections(&self) -> Vec<String>;

    fn status(&self) -> CommandStatus;
}

impl View for BucketsReport {
    fn sections(&self) -> Vec<String> {
        if self.buckets.is_empty() {
            let domain = printable(&self.domain);
            return vec![format!("No limit of {domain} applies to this descriptor. `tidegate explain` shows why.")];
        }
        let row = |bucket: &BucketStatus| {
            let state = match bucket {
                BucketStatus { refusing: true, .. } => "refusing",
                BucketStatus { shadow_refusing: true, .. } => "would refuse",
                _ => "ok",
            };
            let left = format!("{} of {}", i128::from(bucket.capacity) - i128::from(bucket.used), bucket.capacity);
            let full_in =
                if bucket.full_in_ms == 0 { "-".into() } else { short_duration(bucket.full_in_ms.div_ceil(1000)) };
            let rule = &bucket.rule;
            vec![
                rule.id.clone(),
                rule.limit.clone(),
                rule.stage.clone(),
                left,
                full_in,
                state.into(),
                bucket.key.clone(),
            ]
        };
        vec![render(&["RULE", "LIMIT", "STAGE", "LEFT", "FULL IN", "STATE", "KEY"], self.buckets.iter().map(row))]
    }

    fn status(&self) -> CommandStatus {
        if self.buckets.is_empty() {
            return CommandStatus::NoLimit;
        }
        CommandStatus::attention_if(self.buckets.iter().any(|bucket| bucket.refusing))
    }
}

impl View for StatusReport {
    fn sections(&self) -> Vec<String> {
        let mut sections: Vec<_> = self.domains.iter().map(domain_section).collect();
        sections.push(match &self.redis {
            Some(nodes) => nodes_section("REDIS", nodes),
            None => "Buckets are in the replica's memory: it has no REDIS_URL.".into(),
        });
        sections.extend(self.global_redis.iter().map(|nodes| nodes_section("GLOBAL REDIS", nodes)));

        let mut replicas = self.domains.iter().flat_map(|domain| &domain.replicas);
        if let Some(error) = self.reload_error.as_ref().or_else(|| replicas.find_map(|one| one.reload_error.as_ref())) {
            sections.push(indented_list("The last reload failed:", error.lines()));
        }
        sections.push(match self.problems.is_empty() {
            true => "All is well.".into(),
            false => indented_list("Needs attention:", self.problems.iter().map(String::as_str)),
        });
        sections
    }

    fn status(&self) -> CommandStatus {
        CommandStatus::attention_if(!self.problems.is_empty())
    }
}

fn domain_section(domain: &DomainStatus) -> String {
    let mut title = format!("Domain {}", printable(&domain.name));
    if domain.switch != KillSwitch::Clear {
        title += &format!(
            ": kill switch {} for {}",
            domain.switch.name(),
            short_duration(domain.switch_age_seconds.unwrap_or(0))
        );
    }
    let row = |replica: &ReplicaReport| {
        let faults = [
            (replica.lagging, "lagging"),
            (replica.reload_error.is_some(), "reload failed"),
            (replica.open_breakers > 0, "Redis failing"),
        ];
        let faults: Vec<_> = faults.into_iter().filter_map(|(present, name)| present.then_some(name)).collect();
        vec![
            replica.id.clone(),
            replica.version.to_string(),
            replica.digest.chars().take(8).collect(),
            replica.mode.to_string(),
            short_duration(replica.uptime_seconds),
            replica.release.clone(),
            if faults.is_empty() { "ok".into() } else { faults.join(", ") },
        ]
    };
    let header = ["REPLICA", "VERSION", "DIGEST", "MODE", "UP", "RELEASE", "STATE"];
    format!("{title}\n{}", render(&header, domain.replicas.iter().map(row)))
}

fn nodes_section(title: &str, nodes: &[NodeReport]) -> String {
    let row = |node: &NodeReport| {
        let state = match node {
            NodeReport { breaker_open: true, .. } => "failing",
            NodeReport { evicting_policy: true, .. } => "up, may evict",
            _ => "up",
        };
        let last_error = node.last_error.clone().unwrap_or_else(|| "-".into());
        vec![node.address.clone(), state.into(), node.decisions.to_string(), node.queued.to_string(), last_error]
    };
    render(&[title, "STATE", "DECISIONS", "QUEUED", "LAST ERROR"], nodes.iter().map(row))
}

impl View for TopReport {
    fn sections(&self) -> Vec<String> {
        let (domain, replicas) = (printable(&self.domain), replica_count(self.replicas.reached.len()));
        let mut sections = vec![format!("Domain {domain}, the last {} s, over {replicas}", self.window_seconds)];
        if self.hottest.is_empty() {
            sections.push("No request has reached a bucket.".into());
        }
        sections.extend(ranking("HOTTEST", &self.hottest));
        sections.extend(ranking("MOST REFUSED", &self.most_refused));
        for traffic in &self.rules {
            let Some(table) = ranking("WOULD REFUSE", &traffic.would_refuse) else { continue };
            let (rule, counts) = (printable(&traffic.rule.id), traffic.counts);
            let (refused, requests) = (counts.shadow_refused, counts.requests);
            sections.push(format!("Rule {rule} would have refused {refused} of {requests} requests\n{table}"));
        }
        sections.extend(silent_replicas(&self.replicas));
        let uncounted = |error: &String| format!("{}, so the other replicas are not counted.", printable(error));
        sections.extend(self.replicas.store_error.iter().map(uncounted));
        sections
    }

    fn status(&self) -> CommandStatus {
        CommandStatus::attention_if(!self.replicas.is_complete())
    }
}

fn ranking(title: &str, buckets: &[TopBucket]) -> Option<String> {
    let row = |TopBucket { activity, .. }: &TopBucket| {
        let counts = [activity.counts.requests, activity.counts.refused, activity.counts.shadow_refused];
        [activity.descriptor.clone(), activity.rule.clone()].into_iter().chain(counts.map(|n| n.to_string())).collect()
    };
    (!buckets.is_empty()).then(|| render(&[title, "RULE", "REQUESTS", "REFUSED", "SHADOW"], buckets.iter().map(row)))
}

impl View for ModeReport {
    fn sections(&self) -> Vec<String> {
        let effect = match self.mode {
            KillSwitch::Shadow => "counts as usual and refuses nothing",
            KillSwitch::Off => "counts nothing and refuses nothing",
            KillSwitch::Clear => "follows its rule files",
        };
        let (domain, replicas) = (printable(&self.domain), replica_count(self.replicas.reached.len()));
        let mut sections = vec![format!("Domain {domain} {effect}: confirmed by {replicas}.")];
        sections.extend(silent_replicas(&self.replicas));
        sections.extend(self.replicas.store_error.iter().map(|error| {
            let error = printable(error);
            format!("{error}. The other replicas follow once it is back; until then, send this to each of them.")
        }));
        sections
    }

    fn status(&self) -> CommandStatus {
        CommandStatus::attention_if(!self.replicas.is_complete())
    }
}

fn silent_replicas(fanout: &FanoutResult) -> Option<String> {
    (!fanout.silent.is_empty()).then(|| indented_list("No word from:", fanout.silent.iter().map(String::as_str)))
}

fn indented_list<'a>(title: &str, lines: impl Iterator<Item = &'a str>) -> String {
    lines.fold(title.to_owned(), |text, line| format!("{text}\n  {}", printable(line)))
}

fn replica_count(replicas: usize) -> String {
    if replicas == 1 { "1 replica".into() } else { format!("{replicas} replicas") }
}

/// Formats a duration in its two largest units, such as `1h 5m`.
fn short_duration(seconds: u64) -> String {
    let whole = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    whole.split(' ').take(2).collect::<Vec<_>>().join(" ")
}
