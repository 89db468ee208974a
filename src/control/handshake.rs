//! Both sides prove that they hold the secret. No I/O and no clock.
//!
//! 1. The listener sends a [`Challenge`].
//! 2. The dialler sends the preamble, its own nonce, and an HMAC of both nonces.
//! 3. The listener sends a verdict byte, and its own HMAC if the verdict is good.
//! 4. The dialler sends one framed message that says what the connection is for.

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use super::message::{self, Key, Message};

const MAGIC: &[u8; 8] = b"farwrite";
pub(crate) const VERSION: u32 = 7;
/// The magic and the version, which every later version keeps in place.
pub(crate) const PREAMBLE: usize = 12;
pub(crate) const CHALLENGE: usize = PREAMBLE + 8 + 8 + 32;
pub(crate) const VERDICT: usize = 1 + 32;
pub(crate) const MAX_INTRODUCTION: usize = 8192;

/// The fingerprint of a challenge given on a Unix socket. Anyone can take a distant node's socket name on this host,
/// and must not get our memory files by passing that node's TCP handshake through it.
pub(crate) const LOCAL: u64 = 0;

const ACCEPTED: u8 = 0;
const WRONG_SECRET: u8 = 1;

fn mac(key: &[u8], parts: &[&[u8]]) -> Hmac<Sha256> {
    let mut mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    for part in parts.iter() {
        mac.update(part);
    }
    mac
}

fn tag(key: &[u8], parts: &[&[u8]]) -> Key {
    mac(key, parts).finalize().into_bytes().into()
}

/// Binds the connection whose handshake gave `connection` to the session whose handshake gave `session`.
pub(crate) fn binding(session: &Key, connection: &Key) -> Key {
    tag(session, &[b"binding", connection])
}

pub(crate) fn is_binding(session: &Key, connection: &Key, claimed: &Key) -> bool {
    mac(session, &[b"binding", connection]).verify_slice(claimed).is_ok()
}

/// Lets a dialler tell, before the handshake, whether an address led to the node that advertised it.
pub(crate) fn fingerprint(address: &str) -> u64 {
    u64::from_le_bytes(*Sha256::digest(address).first_chunk().expect("a digest has 32 bytes"))
}

fn preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    NotFarwrite,
    Version(u32),
    WrongSecret,
    Malformed,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NotFarwrite => f.write_str("it is not a farwrite node"),
            Self::Version(theirs) => write!(
                f,
                "it speaks protocol version {theirs} and this node speaks {VERSION}. Use one release on every host."
            ),
            Self::WrongSecret => f.write_str(
                "it holds another secret. Set FARWRITE_SECRET to one value on every host, or share ~/.config/farwrite.",
            ),
            Self::Malformed => f.write_str("its introduction is malformed"),
        }
    }
}

/// Judges as much of a preamble as there is.
pub(crate) fn check_preamble(bytes: &[u8]) -> Result<(), Refusal> {
    if !bytes.iter().zip(MAGIC).all(|(given, expected)| given == expected) {
        return Err(Refusal::NotFarwrite);
    }
    match bytes.get(8..).and_then(<[u8]>::first_chunk).map(|version| u32::from_le_bytes(*version)) {
        Some(version) if version != VERSION => Err(Refusal::Version(version)),
        _ => Ok(()),
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Challenge {
    pub node: u64,
    pub fingerprint: u64,
    pub nonce: [u8; 32],
}

impl Challenge {
    pub fn encode(&self) -> Vec<u8> {
        [&preamble()[..], &self.node.to_le_bytes(), &self.fingerprint.to_le_bytes(), &self.nonce].concat()
    }

    pub fn decode(bytes: &[u8; CHALLENGE]) -> Result<Self, Refusal> {
        check_preamble(bytes)?;
        let word = |at| u64::from_le_bytes(bytemuck::pod_read_unaligned(&bytes[at..at + 8]));
        let nonce = bytemuck::pod_read_unaligned(&bytes[PREAMBLE + 16..]);
        Ok(Self { node: word(PREAMBLE), fingerprint: word(PREAMBLE + 8), nonce })
    }

    /// The dialler's second step.
    pub fn answer(&self, secret: &[u8], nonce: &[u8; 32]) -> Vec<u8> {
        [&preamble()[..], nonce, &tag(secret, &[b"dialler", &self.encode(), nonce])].concat()
    }

    /// Checks the listener's verdict, and gives the connection's key.
    pub fn conclude(&self, secret: &[u8], nonce: &[u8; 32], verdict: &[u8; VERDICT]) -> Result<Key, Refusal> {
        let proved = mac(secret, &[b"listener", &self.encode(), nonce]).verify_slice(&verdict[1..]).is_ok();
        (verdict[0] == ACCEPTED && proved).then(|| self.key(secret, nonce)).ok_or(Refusal::WrongSecret)
    }

    fn key(&self, secret: &[u8], nonce: &[u8]) -> Key {
        tag(secret, &[b"key", &self.encode(), nonce])
    }
}

/// The listener's side. It asks for exactly the bytes of the handshake, so what follows stays in the socket.
pub(crate) struct Greeter {
    challenge: Challenge,
    received: Vec<u8>,
    key: Option<Key>,
}

pub(crate) enum Greeting {
    Incomplete,
    /// Send these bytes and go on.
    Reply(Vec<u8>),
    /// Send these bytes, if any, and hang up.
    Refuse(Refusal, Vec<u8>),
    Done(Key, Box<Message>),
}

impl Greeter {
    const ANSWER: usize = PREAMBLE + 32 + 32;

    pub fn new(challenge: Challenge) -> Self {
        Self { challenge, received: Vec::new(), key: None }
    }

    /// How many bytes [`take`](Self::take) may be given.
    pub fn wanted(&self) -> usize {
        let whole = match (self.key, self.received.first_chunk()) {
            (None, _) => Self::ANSWER,
            (_, None) => message::HEADER,
            (_, Some(header)) => message::HEADER + message::parse_header(*header).0,
        };
        whole - self.received.len()
    }

    pub fn take(&mut self, secret: &[u8], bytes: &[u8]) -> Greeting {
        self.received.extend_from_slice(bytes);
        let Some(key) = self.key else { return self.judge(secret) };
        match self.wanted() {
            0 => match message::decode(&self.received[message::HEADER..]) {
                Some(introduction) => Greeting::Done(key, Box::new(introduction)),
                None => Greeting::Refuse(Refusal::Malformed, Vec::new()),
            },
            1..=MAX_INTRODUCTION => Greeting::Incomplete,
            _ => Greeting::Refuse(Refusal::Malformed, Vec::new()),
        }
    }

    fn judge(&mut self, secret: &[u8]) -> Greeting {
        // The challenge has already told the dialler our version.
        if let Err(refusal) = check_preamble(&self.received) {
            return Greeting::Refuse(refusal, Vec::new());
        }
        if self.wanted() > 0 {
            return Greeting::Incomplete;
        }
        let answer = std::mem::take(&mut self.received);
        let challenge = self.challenge.encode();
        let (nonce, proof) = answer[PREAMBLE..].split_at(32);
        if mac(secret, &[b"dialler", &challenge, nonce]).verify_slice(proof).is_err() {
            return Greeting::Refuse(Refusal::WrongSecret, vec![WRONG_SECRET; VERDICT]);
        }
        self.key = Some(self.challenge.key(secret, nonce));
        Greeting::Reply([&[ACCEPTED][..], &tag(secret, &[b"listener", &challenge, nonce])].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHALLENGED: Challenge = Challenge { node: 7, fingerprint: 9, nonce: [1; 32] };
    const NONCE: [u8; 32] = [2; 32];

    fn bytewise(greeter: &mut Greeter, bytes: &[u8]) -> Greeting {
        let outcome = bytes
            .iter()
            .map(|&byte| greeter.take(b"secret", &[byte]))
            .find(|step| !matches!(step, Greeting::Incomplete));
        outcome.unwrap_or(Greeting::Incomplete)
    }

    #[test]
    fn both_sides_derive_one_key_however_the_bytes_are_cut() {
        let mut greeter = Greeter::new(CHALLENGED);
        let seen = Challenge::decode(&CHALLENGED.encode().try_into().unwrap()).unwrap();
        let Greeting::Reply(verdict) = bytewise(&mut greeter, &seen.answer(b"secret", &NONCE)) else { panic!() };
        let key = seen.conclude(b"secret", &NONCE, &verdict.try_into().unwrap()).unwrap();
        let Greeting::Done(theirs, _) = bytewise(&mut greeter, &message::encode(&Message::Ping, false)) else {
            panic!()
        };
        assert_eq!(key, theirs);
        assert!(is_binding(&key, &NONCE, &binding(&theirs, &NONCE)) && !is_binding(&key, &key, &binding(&key, &NONCE)));
    }

    #[test]
    fn a_wrong_secret_or_a_replay_is_refused() {
        let replayed = Challenge { nonce: [3; 32], ..CHALLENGED }.answer(b"secret", &NONCE);
        for answer in [CHALLENGED.answer(b"guess", &NONCE), replayed] {
            let Greeting::Refuse(why, verdict) = bytewise(&mut Greeter::new(CHALLENGED), &answer) else { panic!() };
            assert_eq!(why, Refusal::WrongSecret);
            assert_eq!(CHALLENGED.conclude(b"guess", &NONCE, &verdict.try_into().unwrap()), Err(why));
        }
    }

    #[test]
    fn a_listener_cannot_pass_by_echoing_the_diallers_proof() {
        let echoed = [&[ACCEPTED], &CHALLENGED.answer(b"secret", &NONCE)[PREAMBLE + 32..]].concat();
        assert_eq!(CHALLENGED.conclude(b"secret", &NONCE, &echoed.try_into().unwrap()), Err(Refusal::WrongSecret));
    }

    #[test]
    fn strangers_are_refused_at_their_first_wrong_byte() {
        assert!(matches!(bytewise(&mut Greeter::new(CHALLENGED), b"G"), Greeting::Refuse(Refusal::NotFarwrite, _)));
        let newer = bytewise(&mut Greeter::new(CHALLENGED), b"farwrite\x09\0\0\0");
        assert!(matches!(newer, Greeting::Refuse(Refusal::Version(9), _)));
    }
}
