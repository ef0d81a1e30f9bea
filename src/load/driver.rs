//! The loop: send what is due, wait, count what has ended.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use rustix::event::{Timespec, poll};
use socket2::SockAddr;

use super::connection::{CONNECT_TIMEOUT, Connection, Ended, Outcome, Times, authority};
use super::traffic::Requests;
use super::{Failure, GRACE, LoadError, Plan, Report};

/// How often progress is told, overdue calls are given up and lost connections are replaced.
const TICK: Duration = Duration::from_millis(50);

/// Runs the plan on this thread. `progress` sees the totals so far many times a second, and can end the sending.
pub fn run(plan: &Plan, mut progress: impl FnMut(&Report) -> ControlFlow<()>) -> Result<Report, LoadError> {
    // By default Linux may wake a sleeper 50 µs late, which would count as latency. Without this it is only coarser.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(1));

    let mut driver = Driver::connect(plan)?;
    let mut next_tick = driver.start + TICK;
    loop {
        let now = Instant::now();
        driver.report.elapsed = now - driver.start;
        if now >= next_tick {
            next_tick = now + TICK;
            driver.give_up_overdue(now);
            driver.replace_connections();
            if progress(&driver.report).is_break() {
                driver.duration = driver.duration.min(driver.report.elapsed);
            }
        }
        let next_call = driver.send_due(now);
        if driver.in_flight == 0 && driver.again.is_empty() && driver.next_planned(now).is_none() {
            return Ok(driver.report);
        }
        driver.exchange(next_call.map_or(next_tick, |due| due.min(next_tick)))?;
    }
}

struct Driver<'p> {
    plan: &'p Plan,
    address: SockAddr,
    requests: Requests,
    connections: Vec<Connection>,
    /// The connection that took the last call.
    turn: usize,
    start: Instant,
    duration: Duration,
    /// Calls taken from the plan so far.
    begun: u64,
    in_flight: usize,
    /// The planned times of calls that a server turned away unseen.
    again: VecDeque<Instant>,
    ended: Vec<Ended>,
    buffer: Vec<u8>,
    report: Report,
}

impl<'p> Driver<'p> {
    /// The clock starts once every connection can take calls.
    fn connect(plan: &'p Plan) -> Result<Driver<'p>, LoadError> {
        let requests = Requests::new(&plan.traffic, authority(&plan.address))?;
        let unreachable = |source| LoadError::Unreachable { address: plan.address.clone(), source };
        let (first, address) = Connection::first(plan).map_err(unreachable)?;
        let others = (1..plan.connections).map(|_| Connection::established(plan, &address));
        let connections = [Ok(first)].into_iter().chain(others).collect::<Result<_, _>>().map_err(unreachable)?;
        let mut driver = Driver {
            plan,
            address,
            requests,
            connections,
            turn: 0,
            start: Instant::now(),
            duration: plan.duration,
            begun: 0,
            in_flight: 0,
            again: VecDeque::new(),
            ended: Vec::new(),
            buffer: vec![0; 1 << 18],
            report: Report::default(),
        };
        let deadline = driver.start + CONNECT_TIMEOUT;
        while !driver.connections.iter().all(Connection::has_room) {
            driver.exchange(deadline)?;
            if driver.connections.is_empty() || Instant::now() >= deadline {
                return Err(LoadError::NotGrpc { address: plan.address.clone() });
            }
        }
        driver.start = Instant::now();
        Ok(driver)
    }

    /// When the plan's next call should go, if it has another.
    fn next_planned(&self, now: Instant) -> Option<Instant> {
        let offset = match self.plan.rate {
            Some(rate) => Duration::from_secs_f64(self.begun as f64 / rate.max(1) as f64),
            None => now - self.start,
        };
        (offset < self.duration && self.plan.calls.is_none_or(|calls| self.begun < calls)).then(|| self.start + offset)
    }

    /// Sends until nothing is due or there is no room. In the first case, says when the next call is due.
    fn send_due(&mut self, now: Instant) -> Option<Instant> {
        let share = self.plan.in_flight.div_ceil(self.plan.connections.max(1));
        while self.in_flight < self.plan.in_flight {
            let planned = self.again.front().copied().or_else(|| self.next_planned(now))?;
            if planned > now {
                return Some(planned);
            }
            let count = self.connections.len();
            self.turn = (1..=count).map(|step| (self.turn + step) % count).find(|&index| {
                self.connections[index].has_room() && self.connections[index].protocol.open_calls() < share
            })?;
            self.connections[self.turn].send(self.requests.next(), Times { planned, sent: now });
            self.begun += u64::from(self.again.pop_front().is_none());
            self.in_flight += 1;
        }
        None
    }

    /// Writes, waits for input no longer than `until`, and reads.
    fn exchange(&mut self, until: Instant) -> Result<(), LoadError> {
        let mut sockets: Vec<_> = self.connections.iter_mut().map(Connection::flush).collect();
        let wait = Timespec::try_from(until.saturating_duration_since(Instant::now())).unwrap_or_default();
        match poll(&mut sockets, Some(&wait)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(LoadError::Poll(error.into())),
        }
        let ready: Vec<_> = (0..sockets.len()).filter(|&index| !sockets[index].revents().is_empty()).collect();
        let (mut closing, mut broken) = (false, false);
        for index in ready {
            let connection = &mut self.connections[index];
            connection.read(&mut self.buffer, &mut self.ended);
            self.report.unlimited |= connection.protocol.saw_no_limit();
            closing |= connection.protocol.is_closing();
            broken |= connection.broken;
            self.count_ended();
        }
        // A server that asks for a new connection gets one at once; one that fails is left until the next tick.
        if broken {
            self.connections.retain(|connection| !connection.broken);
        } else if closing {
            self.replace_connections();
        }
        Ok(())
    }

    fn count_ended(&mut self) {
        let now = Instant::now();
        self.in_flight -= self.ended.len();
        for Ended { planned, outcome } in self.ended.drain(..) {
            match outcome {
                Outcome::Allowed => self.report.allowed += 1,
                Outcome::Refused => self.report.refused += 1,
                Outcome::Failed(failure) => self.report.record_failures(failure, 1),
                Outcome::Unseen => self.again.push_back(planned),
            }
            if matches!(outcome, Outcome::Allowed | Outcome::Refused) {
                self.report.record_latency(now - planned, self.plan.timeout);
            }
        }
    }

    fn give_up_overdue(&mut self, now: Instant) {
        let Some(overdue) = now.checked_sub(self.plan.timeout.saturating_add(GRACE)) else { return };
        for connection in &mut self.connections {
            connection.give_up(overdue, Failure::NoAnswer, &mut self.ended);
        }
        self.count_ended();
        let (waiting, begun) = (self.again.len(), self.begun);
        self.again.retain(|&planned| planned > overdue);
        while self.next_planned(now).is_some_and(|planned| planned <= overdue) {
            self.begun += 1;
        }
        let unsent = (waiting - self.again.len()) as u64 + self.begun - begun;
        if unsent > 0 {
            self.report.record_failures(Failure::NotSent, unsent);
        }
    }

    fn replace_connections(&mut self) {
        self.connections.retain(|connection| !connection.protocol.is_closing() || connection.protocol.open_calls() > 0);
        let usable = self.connections.iter().filter(|connection| !connection.protocol.is_closing()).count();
        let begun = (usable..self.plan.connections).map_while(|_| Connection::begun(self.plan, &self.address).ok());
        self.connections.extend(begun);
    }
}
