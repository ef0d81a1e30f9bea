//! Words the standings of a request's charges as its answer.

use std::rc::Rc;
use std::time::Duration;

use super::dispatch::admission_of;
use super::plan::{Note, Plan};
use super::standing::Standing;
use super::{Answer, BucketOutcome, BucketReport, Reason, Refusal, Status, Verdict};
use crate::bucket::{Charge, Decision, Role, Shape};
use crate::rules::{Mode, Policy};

pub fn answer<'r>(plan: Plan<'r>, decision: Rc<Decision>, standings: &[Standing], mode: Mode) -> Answer<'r> {
    let Plan { domain, notes, links, mut statuses } = plan;
    let charges = &decision.charges;
    for link in links {
        let (note, standing) = (&notes[link.charge], &standings[link.charge]);
        // A bucket fails by the strictest policy that reaches it, but each status follows its own descriptor's.
        let anothers_policy = standing.failure.is_some_and(|(_, policy)| policy != link.policy);
        if !(anothers_policy && (standing.level.is_none() || link.policy == Policy::Allow)) {
            describe(&mut statuses[link.descriptor], &charges[link.charge], note, standing);
        }
    }

    let admitted = admission_of(charges.iter().zip(standings)).admitted();
    let decided =
        || charges.iter().zip(&notes).zip(standings).map(|((charge, note), standing)| (charge, note, standing));
    let cause = if admitted {
        decided().filter(|(_, note, standing)| note.shadow && !standing.had_room).max_by_key(|it| rank(it.2))
    } else {
        // The request passes once every vetoing bucket has room, and any one quota.
        let vetoing = decided().filter(|(charge, _, standing)| charge.role == Role::Veto && blocks(standing));
        let quota = decided().filter(|(charge, ..)| charge.role == Role::Quota).min_by_key(|it| rank(it.2));
        vetoing.chain(quota.filter(|it| blocks(it.2))).max_by_key(|it| rank(it.2))
    };
    let enforced = !admitted && mode == Mode::Enforce;
    let (verdict, refusal) = match cause {
        Some((.., Standing { failure: Some((fault, Policy::Error)), .. })) => {
            (if enforced { Verdict::Unavailable(*fault) } else { Verdict::Allowed }, None)
        }
        _ => {
            let refusal = cause.map(|(_, note, standing)| Refusal {
                rule: note.rule,
                reason: reason(standing),
                retry_after: standing.wait,
                shadow: !enforced,
            });
            (if enforced { Verdict::Refused } else { Verdict::Allowed }, refusal)
        }
    };

    let repeated = standings.iter().any(|standing| standing.repeated);
    let reported = Rc::unwrap_or_clone(decision).charges.into_iter().zip(&notes).zip(standings);
    let buckets = reported.map(|((charge, note), standing)| bucket(charge, note, standing, mode)).collect();
    Answer { domain: Some(domain), mode, verdict, statuses, refusal, buckets, repeated }
}

pub fn bucket<'r>(charge: Charge, note: &Note<'r>, standing: &Standing, mode: Mode) -> BucketReport<'r> {
    let outcome = match (standing.had_room, standing.failure) {
        (true, None) => BucketOutcome::Allowed,
        (true, Some(_)) => BucketOutcome::FailureAllowed,
        (false, Some((_, Policy::Error))) => BucketOutcome::Error,
        (false, _) if note.shadow || mode == Mode::Shadow => BucketOutcome::ShadowDenied,
        (false, None) => BucketOutcome::Denied,
        (false, Some(_)) => BucketOutcome::FailureDenied,
    };
    let level = standing.level.unwrap_or_default();
    BucketReport {
        rule: note.rule,
        key: charge.key,
        limit: charge.limit,
        descriptor: note.descriptor,
        cost: charge.take,
        used: level.used,
        until_full: level.until_full,
        outcome,
        failure: standing.failure,
    }
}

/// Makes this bucket the status's deciding one, if it refuses for longer or has less left than the one so far.
fn describe<'r>(status: &mut Status<'r>, charge: &Charge, note: &Note<'r>, standing: &Standing) {
    let over_limit = !standing.had_room && !note.shadow;
    let (remaining, reset) = match (standing.level, standing.had_room) {
        (None, true) => return,
        (Some(level), true) => (level.left, level.until_full),
        (Some(level), false) if matches!(charge.limit.shape(), Shape::Window { .. }) => (0, level.until_full),
        (_, false) => (0, standing.wait.unwrap_or(Duration::from_micros(charge.limit.period().micros()))),
    };
    let decides = match (over_limit, status.over_limit) {
        (true, true) => reset > status.reset,
        (false, false) => status.limit.is_none() || remaining < status.remaining,
        _ => over_limit,
    };
    if decides {
        *status = Status { over_limit, limit: Some((note.rule, charge.limit)), remaining, reset, ..*status };
    }
}

/// Whether the same request would be refused now. A `rate_limit` with room can be spent by the refused request itself.
fn blocks(standing: &Standing) -> bool {
    !standing.had_room || standing.wait != Some(Duration::ZERO)
}

/// Orders causes of a refusal: a real refusal outranks an error, and a longer wait a shorter one.
fn rank(standing: &Standing) -> (bool, Duration) {
    (!matches!(standing.failure, Some((_, Policy::Error))), standing.wait.unwrap_or(Duration::MAX))
}

fn reason(standing: &Standing) -> Reason {
    match standing {
        Standing { level: None, .. } => Reason::StoreUnavailable,
        Standing { wait: None, .. } => Reason::ExceedsCapacity,
        _ => Reason::RateLimited,
    }
}
