//! The kinds of finding: which fail a run, and what to do about each.

/// In the order in which they are listed. Those up to `OverLatency` fail the run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    WrongData,
    Missing,
    NicDown,
    Failed,
    Outage,
    Fallback,
    UnderRate,
    UnderMedian,
    UnderBaseline,
    AtCaller,
    OverLatency,
    Slow,
    Lagging,
    Worse,
    Stall,
    Dip,
    RailDown,
    FewerNics,
    Errors,
    Retries,
    Unjudged,
}

impl Kind {
    pub fn fails(self) -> bool {
        self <= Self::OverLatency
    }

    pub fn is_outlier(self) -> bool {
        matches!(self, Self::UnderMedian | Self::Slow | Self::Lagging)
    }

    /// Ends a sentence that begins "3 of 12 links".
    pub fn of_links(self) -> &'static str {
        match self {
            Self::WrongData => "delivered wrong data",
            Self::Outage => "had an outage",
            Self::Fallback => "fell back from verbs",
            Self::UnderRate => "are under --min-gb-per-s",
            Self::UnderMedian | Self::UnderBaseline => "are under --min-percent",
            Self::OverLatency => "are over --max-p99",
            Self::Slow => "are slow",
            Self::Lagging => "have a high latency",
            Self::Worse => "have got worse",
            Self::Stall => "stalled",
            Self::Dip => "slowed down for a while",
            Self::Errors => "count errors",
            Self::Retries => "retry",
            Self::RailDown => "have a rail down",
            Self::Failed | Self::Missing | Self::NicDown | Self::FewerNics | Self::AtCaller | Self::Unjudged => {
                "failed"
            }
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::WrongData => {
                "Take these hosts out of service. Run them with --verify all against a sound host, to learn whether \
                 the fault follows a host or a path."
            }
            Self::AtCaller => "See the output of the host that has connected.",
            Self::Missing => "Look at that rank's own output, and check that its host can reach rank 0.",
            Self::NicDown | Self::FewerNics | Self::RailDown => {
                "Check the NIC's cable, switch port and driver. farwrite doctor on that host says what it sees."
            }
            Self::Failed => {
                "Run farwrite doctor on these hosts. It tests each step from the address to the first write."
            }
            Self::Outage | Self::Stall | Self::Dip => {
                "Look in the hosts' and switches' logs for a link that went down, or for other load, at that time."
            }
            Self::Fallback => "Run farwrite doctor on these hosts. To measure TCP, pass --transport tcp.",
            Self::UnderRate | Self::UnderMedian | Self::Slow => {
                "Check the link's rate, the NIC's PCIe width, the cable, and other load on the host. If --pattern \
                 serial is fast, the links share a bottleneck."
            }
            Self::OverLatency | Self::Lagging => "Check for other load, for CPU power saving, and for a longer route.",
            Self::UnderBaseline | Self::Worse => {
                "Repeat the run, and then look for what has changed since the baseline."
            }
            Self::Errors | Self::Retries => {
                "Packets are lost or damaged. Check the cable and the switch port's counters, and on RoCE that flow \
                 control is the same at both ends."
            }
            Self::Unjudged => "Measure more links with --all-pairs, or give a --baseline with the same rows.",
        }
    }
}
