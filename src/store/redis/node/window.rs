//! Decides when a connection's next pipeline leaves.
//!
//! Two pipelines in flight keep a nearby Redis busy, and the calls that wait for one of them form a batch. For a
//! distant Redis that wait would use up their time, so more pipelines leave once a quarter of the spare time is gone.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// With two, Redis runs one pipeline while this thread handles the last replies and fills the next.
pub const UNPACED_PIPELINES: usize = 2;
/// No further pipeline leaves while this many charges are in flight. A backlog stays here, where it can be dropped.
const MAX_CHARGES_IN_FLIGHT: usize = 2048;
const SHORTEST_WAIT: Duration = Duration::from_micros(500);

/// Scripts that were written together.
pub struct Pipeline {
    pub sent: Instant,
    pub charges: usize,
    /// The latest of its callers' deadlines.
    pub deadline: Instant,
}

/// The deadlines of the decisions that wait to be sent.
#[derive(Clone, Copy)]
pub struct QueuedDeadlines {
    pub earliest: Instant,
    pub of_newest: Instant,
}

/// The pipelines in flight on one connection, and how long the last ones took.
#[derive(Default)]
pub struct SendWindow {
    in_flight: VecDeque<Pipeline>,
    charges: usize,
    last_round_trips: [Duration; 2],
    fastest_round_trip: Option<Duration>,
    /// Since when the queued decisions have waited for a reply to make room.
    waiting_since: Option<Instant>,
}

impl SendWindow {
    /// When the next pipeline should leave. `None` means not before a reply or a new decision has come.
    pub fn next_send(&mut self, now: Instant, queued: QueuedDeadlines) -> Option<Instant> {
        if self.in_flight.len() < UNPACED_PIPELINES {
            return Some(now);
        }
        let since = *self.waiting_since.get_or_insert(now);
        // Sending more to a Redis that has stalled would only leave more decisions with an unknown fate.
        let has_stalled = now + (now - self.in_flight[0].sent) > queued.of_newest;
        if has_stalled || self.charges >= MAX_CHARGES_IN_FLIGHT {
            return None;
        }
        let spare = queued.earliest.saturating_duration_since(since + self.last_round_trips[0]);
        Some(since + (spare / 4).max(SHORTEST_WAIT))
    }

    pub fn note_queue_emptied(&mut self) {
        self.waiting_since = None;
    }

    pub fn push(&mut self, pipeline: Pipeline) {
        self.charges += pipeline.charges;
        self.in_flight.push_back(pipeline);
    }

    /// The oldest pipeline has had its last reply.
    pub fn pop(&mut self, now: Instant) {
        let Some(pipeline) = self.in_flight.pop_front() else { return };
        let round_trip = now - pipeline.sent;
        self.charges -= pipeline.charges;
        self.last_round_trips = [round_trip, self.last_round_trips[0]];
        self.fastest_round_trip = Some(self.fastest_round_trip.map_or(round_trip, |fastest| fastest.min(round_trip)));
    }

    /// How long a reply may take under a backlog: the distance to Redis, and twice the recent time spent in it.
    pub fn round_trip_under_backlog(&self) -> Duration {
        let [last, previous] = self.last_round_trips;
        (last.min(previous) * 2).saturating_sub(self.fastest_round_trip.unwrap_or_default())
    }

    /// The latest deadline of the decisions in flight, if there are any.
    pub fn last_deadline(&self) -> Option<Instant> {
        self.in_flight.iter().map(|pipeline| pipeline.deadline).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_micros(100);
    /// What a call has under Envoy's default timeout.
    const BUDGET: Duration = Duration::from_millis(15);

    /// Runs a second of evenly spaced calls. Returns how many were answered in time, and how many pipelines left.
    fn simulate(steps_between_calls: u32, round_trip: Duration) -> (usize, usize) {
        let (start, mut window) = (Instant::now(), SendWindow::default());
        let (mut queued, mut in_time, mut pipelines) = (Vec::new(), 0, 0);
        for step in 0..11_000 {
            let now = start + STEP * step;
            while window.in_flight.front().is_some_and(|oldest| oldest.sent + round_trip <= now) {
                window.pop(now);
            }
            if step < 10_000 && step % steps_between_calls == 0 {
                queued.push(now + BUDGET);
            }
            let (Some(&earliest), Some(&of_newest)) = (queued.first(), queued.last()) else { continue };
            if window.next_send(now, QueuedDeadlines { earliest, of_newest }).is_some_and(|at| at <= now) {
                window.push(Pipeline { sent: now, charges: queued.len(), deadline: of_newest });
                window.note_queue_emptied();
                in_time += queued.drain(..).filter(|&deadline| now + round_trip <= deadline).count();
                pipelines += 1;
            }
        }
        (in_time, pipelines)
    }

    #[test]
    fn a_distant_redis_answers_every_call_in_time() {
        for (steps_between_calls, calls) in [(40, 250), (10, 1000), (1, 10_000)] {
            for millis in [5, 8, 10] {
                assert_eq!(simulate(steps_between_calls, Duration::from_millis(millis)).0, calls);
            }
        }
    }

    #[test]
    fn a_nearby_redis_gets_two_pipelines_in_a_round_trip() {
        let (in_time, pipelines) = simulate(1, Duration::from_millis(2));
        assert!(in_time == 10_000 && pipelines <= 1002, "{pipelines}");
    }

    #[test]
    fn a_stalled_redis_gets_nothing_after_one_deadline() {
        assert!(simulate(1, Duration::from_secs(10)).1 <= 6);
    }
}
