//! A relay on loopback that stands in for a network. It can be slow, and can lose single connections.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use farwrite::{Config, Node};

/// One relayed connection.
pub struct Flow {
    ends: [TcpStream; 2],
    is_silenced: AtomicBool,
    /// Whether either end has hung up.
    is_over: AtomicBool,
}

impl Flow {
    /// From now on nothing passes, and neither end hears of that, as when a firewall has forgotten it.
    pub fn silence(&self) {
        self.is_silenced.store(true, SeqCst);
    }

    pub fn sever(&self) {
        self.ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
    }

    fn carry(&self, from: usize, pause: Duration) {
        let ([mut source, mut sink], mut buffer) = ([&self.ends[from], &self.ends[1 - from]], vec![0; 1 << 18]);
        while let Ok(count @ 1..) = source.read(&mut buffer) {
            std::thread::sleep(pause);
            if !self.is_silenced.load(SeqCst) && sink.write_all(&buffer[..count]).is_err() {
                self.sever();
            }
        }
        self.is_over.store(true, SeqCst);
        if !self.is_silenced.load(SeqCst) {
            let _ = sink.shutdown(Shutdown::Write);
        }
    }
}

#[derive(Default)]
struct Shared {
    target: Mutex<String>,
    flows: Mutex<Vec<Weak<Flow>>>,
    refusals: AtomicUsize,
}

/// A burst of calls ends with a pause of this length.
const PAUSE: Duration = Duration::from_millis(100);
/// The calls that open a burst when two rails are down: one for the control connection, and a probe of each.
const PROBES: usize = 3;

/// It takes calls until it is dropped.
pub struct Relay {
    pub address: String,
    shared: Arc<Shared>,
}

impl Relay {
    /// It holds each piece of up to 256 KiB for `pause`.
    pub fn new(pause: Duration) -> Self {
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Shared>::default());
        let (address, weak) = (listener.local_addr().unwrap().to_string(), Arc::downgrade(&shared));
        std::thread::spawn(move || {
            let (mut last_call, mut in_burst) = (Instant::now(), PROBES);
            while let (Ok((caller, _)), Some(shared)) = (listener.accept(), weak.upgrade()) {
                let has_paused = std::mem::replace(&mut last_call, Instant::now()).elapsed() > PAUSE;
                in_burst = if has_paused { 1 } else { in_burst + 1 };
                if in_burst > PROBES && shared.refusals.fetch_update(SeqCst, SeqCst, |n| n.checked_sub(1)).is_ok() {
                    continue;
                }
                let Ok(callee) = TcpStream::connect(&*shared.target.lock().unwrap()) else { continue };
                let flow = Arc::new(Flow { ends: [caller, callee], is_silenced: false.into(), is_over: false.into() });
                shared.flows.lock().unwrap().push(Arc::downgrade(&flow));
                for (from, flow) in [flow.clone(), flow].into_iter().enumerate() {
                    flow.ends[from].set_nodelay(true).unwrap();
                    std::thread::spawn(move || flow.carry(from, pause));
                }
            }
        });
        Self { address, shared }
    }

    pub fn lead_to(&self, address: &str) {
        *self.shared.target.lock().unwrap() = address.into();
    }

    /// Hangs up on the next `count` calls that come late in a burst, as a node that is far behind seems to.
    pub fn refuse_in_bursts(&self, count: usize) {
        self.shared.refusals.store(count, SeqCst);
    }

    /// Starts a node whose callers all come through this relay.
    pub fn node(&self, config: &Config) -> Node {
        let (node, address) = node_behind(&self.address, config);
        self.lead_to(&address);
        node
    }

    /// The connections that are open, oldest first.
    pub fn flows(&self) -> Vec<Arc<Flow>> {
        let flows = self.shared.flows.lock().unwrap();
        let is_open = |flow: &Arc<Flow>| !flow.is_silenced.load(SeqCst) && !flow.is_over.load(SeqCst);
        flows.iter().filter_map(Weak::upgrade).filter(is_open).collect()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        drop(std::mem::take(&mut self.shared));
        let _ = TcpStream::connect(&self.address);
    }
}

/// A node that gives the address of `relay` as its own, and where it really listens.
pub fn node_behind(relay: &str, config: &Config) -> (Node, String) {
    // The relay holds this port on 127.0.0.1, so nothing has it on all addresses or on this one.
    let (address, mut config) = (relay.replace("127.0.0.1", "127.79.0.1"), config.clone());
    config.advertise = Some(relay.into());
    (Node::listen_with(&address, &config).unwrap(), address)
}
