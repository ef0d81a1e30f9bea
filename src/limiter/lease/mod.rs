//! Leases: tokens taken from a bucket ahead of time and spent nearby.
//!
//! One piece of logic, `ledger`, serves two tiers: a replica leases from Redis into its memory, and from the global
//! Redis into its region's. `table` holds the ledgers, `keeper` does their I/O, and `spend` is the request's side.

mod keeper;
mod ledger;
mod meter;
#[cfg(test)]
mod simulation;
mod spend;
mod table;
#[cfg(test)]
mod tests;

pub(super) use spend::Attempt;
pub(super) use table::{Holding, Leases};

const SECOND: i64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseTier {
    /// From Redis into a replica's memory: `lease: true`.
    Replica,
    /// From the global Redis into a region's: `scope: global`.
    Region,
}

/// Running totals of one tier of leases.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeaseStats {
    pub leased: u64,
    pub spent: u64,
    pub returned: u64,
    pub lost: u64,
}

impl std::ops::Add for LeaseStats {
    type Output = LeaseStats;

    fn add(self, other: LeaseStats) -> LeaseStats {
        LeaseStats {
            leased: self.leased + other.leased,
            spent: self.spent + other.spent,
            returned: self.returned + other.returned,
            lost: self.lost + other.lost,
        }
    }
}
