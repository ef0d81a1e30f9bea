//! Formats the report of a replay for a terminal.

use std::cmp::Reverse;

use crate::cli::table::{self, printable};
use crate::rehearse::replay::{Comparison, JudgedLimit, Peaks, Report, TenantReport};

const BAR_WIDTH: u64 = 30;

/// Warnings that the report is incomplete.
pub fn warnings(report: &Report) -> impl Iterator<Item = String> {
    let skipped = report.skipped_lines.iter().map(ToString::to_string);
    let missing =
        report.missing_values.iter().map(|(field, lines)| format!("lines with no value for `{field}`: {lines}"));
    let others = [
        (report.unlimited == report.requests, "no request reached a limit; compare --descriptor with the rules"),
        (report.evicted_buckets > 0, "more buckets were in use than fit in memory, so some refusals are missing"),
        (!report.tenants_complete, "there are too many refused tenants to track, so their counts may be too low"),
    ];
    let others = others.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.into());
    skipped.chain(missing).chain(others)
}

/// Each list is cut to its first `top` items.
pub fn render(report: &Report, top: usize) -> String {
    let Report { requests, refused, skipped, unlimited, from, to, .. } = report;
    let mut sections = vec![format!(
        "domain {}, from {from} to {to}\n{requests} requests, {refused} refused ({}), {unlimited} under no limit; \
         {skipped} lines skipped",
        printable(&report.domain),
        percent(*refused, *requests),
    )];
    sections.extend(limits(&report.limits, top));
    sections.extend(tenants(&report.tenants, top));
    if let Some(comparison) = &report.against {
        sections.extend(changes(comparison, &report.tenants, top));
    }
    sections.extend(report.limits.iter().take(top).map(histogram));
    let unjudged = report.not_judged.iter().map(|unjudged| {
        vec![unjudged.summary.rule_id.clone(), unjudged.summary.origin.to_string(), unjudged.reason.into()]
    });
    sections.extend(first_rows(&["NOT JUDGED", "WHERE", "WHY"], unjudged, top));
    sections.join("\n\n")
}

fn limits(limits: &[JudgedLimit], top: usize) -> Option<String> {
    let row = |JudgedLimit { summary, requests, refused, demand }: &JudgedLimit| {
        let mut row = vec![summary.rule_id.clone(), summary.limit.clone(), summary.state.into()];
        row.extend([requests.to_string(), format!("{refused} ({})", percent(*refused, *requests))]);
        row.extend([demand.p50, demand.p99, demand.p100].map(|peak| peak.to_string()));
        row
    };
    let header = ["LIMIT", "SIZE", "STATE", "REQUESTS", "REFUSED", "P50", "P99", "P100"];
    let legend =
        "\nP50, P99, P100: the count that would have been enough for half, 99% and all of the limit's buckets.";
    first_rows(&header, limits.iter().map(row), top).map(|table| table + legend)
}

fn tenants(tenants: &[TenantReport], top: usize) -> Option<String> {
    let row = |it: &TenantReport| {
        vec![it.tenant.clone(), it.refused.to_string(), main_limit(it), it.first.clone(), it.last.clone()]
    };
    first_rows(&["TENANT", "REFUSED", "MOSTLY BY", "FIRST", "LAST"], tenants.iter().map(row), top)
}

fn changes(comparison: &Comparison, tenants: &[TenantReport], top: usize) -> impl Iterator<Item = String> {
    let Comparison { refused_before, newly_refused, newly_allowed } = comparison;
    let before = |tenant: &TenantReport| tenant.refused_before.unwrap_or(0);
    let mut worse: Vec<_> = tenants.iter().filter(|tenant| tenant.refused > before(tenant)).collect();
    worse.sort_by_key(|tenant| Reverse(tenant.refused - before(tenant)));
    let row =
        |it: &TenantReport| vec![it.tenant.clone(), before(it).to_string(), it.refused.to_string(), main_limit(it)];
    let summary = format!(
        "The old rules refuse {refused_before}: {newly_refused} requests are newly refused, and {newly_allowed} newly allowed."
    );
    let table = first_rows(&["NEWLY REFUSED", "BEFORE", "AFTER", "MOSTLY BY"], worse.into_iter().map(row), top);
    std::iter::once(summary).chain(table)
}

fn histogram(limit: &JudgedLimit) -> String {
    let Peaks { buckets, sampled, histogram, .. } = &limit.demand;
    let tallest = histogram.iter().map(|bar| bar.buckets).max().unwrap_or(0).max(1);
    let rows = histogram.iter().map(|bar| {
        let range = if bar.from == bar.to { bar.to.to_string() } else { format!("{}-{}", bar.from, bar.to) };
        vec![range, bar.buckets.to_string(), "#".repeat((bar.buckets * BAR_WIDTH).div_ceil(tallest) as usize)]
    });
    let about = if *sampled { "about " } else { "" };
    let title = format!("{} ({}), {about}{buckets} buckets", limit.summary.rule_id, limit.summary.limit);
    format!("{}\n{}", printable(&title), table::render(&["PEAK DEMAND", "BUCKETS", ""], rows))
}

fn main_limit(tenant: &TenantReport) -> String {
    tenant.limits.iter().max_by_key(|(_, refused)| **refused).map(|(id, _)| id.clone()).unwrap_or_default()
}

/// A table of the first `top` rows, or `None` if there are no rows.
fn first_rows(header: &[&str], rows: impl ExactSizeIterator<Item = Vec<String>>, top: usize) -> Option<String> {
    let more = match rows.len() {
        0 => return None,
        count if count > top => format!("\nand {} more; --top or --json shows them", count - top),
        _ => String::new(),
    };
    Some(table::render(header, rows.take(top)) + &more)
}

/// A share that is not zero never shows as zero.
fn percent(part: u64, whole: u64) -> String {
    match 100.0 * part as f64 / whole.max(1) as f64 {
        ..0.05 if part > 0 => "<0.1%".into(),
        percent => format!("{percent:.1}%"),
    }
}
