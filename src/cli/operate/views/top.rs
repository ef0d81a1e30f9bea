//! Prints the report of `top`.

use super::{CommandStatus, View, replica_count, silent_replicas, unmatched_section};
use crate::cli::table::{printable, render};
use crate::operate::{TopBucket, TopReport};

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
        let by_policy = self.calls.counts.refused_by_policy;
        sections.extend((by_policy > 0).then(|| format!("A failure policy made {by_policy} of the refusals.")));
        sections.extend(unmatched_section(&self.unmatched));
        sections.extend(silent_replicas(&self.replicas.silent));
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
