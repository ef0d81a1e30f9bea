//! Groups the decisions of a pipeline into scripts.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::queue::Job;

/// Redis serves nobody else during a script, so a script is kept short.
pub const DECISIONS_PER_SCRIPT: usize = 64;
/// A decision with more charges than this has a script to itself.
pub const CHARGES_PER_SCRIPT: usize = 512;
/// A slot counts as moving for this long after each `ASK` or `TRYAGAIN`.
const MOVING_FOR: Duration = Duration::from_secs(2);

/// Says which decisions may share a script on one connection.
#[derive(Default)]
pub struct ScriptGrouping {
    /// Whether a probe has shown that a script may cover all slots of this cluster node.
    pub across_slots: bool,
    /// One key of a moving slot would fail a script for the whole node, so each has scripts of its own until then.
    moving_slots: HashMap<u64, Instant>,
}

impl ScriptGrouping {
    pub fn note_moving(&mut self, slot: u64, now: Instant) {
        self.moving_slots.insert(slot, now + MOVING_FOR);
    }

    /// Puts jobs that may share a script side by side. The jobs of one partition stay in order.
    pub fn arrange(&mut self, jobs: &mut [Job], now: Instant) {
        if !self.moving_slots.is_empty() {
            self.moving_slots.retain(|_, until| *until > now);
            jobs.iter_mut().for_each(|job| job.own_slot |= self.moving_slots.contains_key(&job.partition));
        }
        let order = |job: &Job| (!job.own_slot, job.partition);
        if !jobs.is_sorted_by_key(order) {
            jobs.sort_by_key(order);
        }
    }

    /// How many of these jobs go in the first script.
    pub fn script_length(&self, jobs: &[Job]) -> usize {
        let Some((first, others)) = jobs.split_first() else { return 0 };
        let mut charges = first.script_charges();
        let fits = |job: &&Job| {
            charges += job.script_charges();
            (job.partition == first.partition || self.across_slots && !job.own_slot && !first.own_slot)
                && job.asking == first.asking
                && !(job.alone || first.alone)
                && charges <= CHARGES_PER_SCRIPT
        };
        1 + others.iter().take(DECISIONS_PER_SCRIPT - 1).take_while(fits).count()
    }
}
