//! Keeps the KV caches of several conversations, so that callers who take turns each read only their new tokens.
//!
//! One sequence runs them all. The others' caches are parked in the host's memory, where each takes only the bytes of
//! its tokens, on any device. A copy is also how a new conversation takes over a long system prompt from another.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use sconce_protocol::{Code, Device, Diagnostic, LoadReport, Message, format_bytes};

use crate::job::Job;
use crate::model::{Contents, Sequence};

const MOST_PARKED: usize = 16;
/// So many of the conversations that have come back outlast those that have not, such as a client's side requests.
const MOST_PROTECTED: usize = 4;
const MOST_BYTES: u64 = 8 << 30;
/// The tokens beyond its prompt for which a request is left room.
const REPLY_ROOM: usize = 4096;

/// The conversation that a cache holds.
#[derive(Clone, Copy, PartialEq)]
enum Owner {
    /// The engine's own, as the chat's. No other request reads its cache, and it reads no other's.
    Own,
    Shared {
        /// The hash of its last request's messages.
        messages: Option<u64>,
        prompt_tokens: usize,
        has_come_back: bool,
    },
}

#[derive(Clone)]
struct Parked {
    owner: Owner,
    contents: Contents,
    bytes: Arc<Vec<u8>>,
}

pub struct ParkedCaches {
    /// The owner of the sequence's cache.
    running: Owner,
    /// The least recently used comes first.
    parked: Vec<Parked>,
    budget: u64,
}

/// The hash of each prefix of `messages`.
fn lineage(messages: &[Message]) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    let with_next = |message: &Message| {
        let pictures: Vec<_> = message.pictures.iter().map(|placed| placed.picture.digest()).collect();
        (message.role as u8, &message.content, &message.tool_call_id, pictures).hash(&mut hasher);
        hasher.finish()
    };
    messages.iter().map(with_next).collect()
}

impl ParkedCaches {
    /// The caches may take half of what the model leaves of the `free` memory.
    pub fn new(report: &LoadReport, free: Option<u64>) -> Self {
        let on_host = report.division.map_or(report.memory, |division| division.host_memory);
        let budget = free.map_or(u64::MAX, |free| free.saturating_sub(on_host.total_bytes()) / 2).min(MOST_BYTES);
        Self { running: Owner::Own, parked: Vec::new(), budget }
    }

    /// Gives `sequence` the cache that serves a shared request best. Its prompt is `wanted`, made of `messages`.
    pub fn switch_to_shared(
        &mut self,
        sequence: &mut Sequence,
        wanted: &Contents,
        messages: &[Message],
        job: &mut Job<'_>,
    ) {
        let lineage = lineage(messages);
        // Tokens alone cannot tell that a conversation goes on, since templates rewrite the replies before the last.
        let goes_on = |owner: Owner, shared: usize| match owner {
            Owner::Own => false,
            Owner::Shared { messages, prompt_tokens, .. } => {
                shared >= prompt_tokens || messages.is_some_and(|hash| lineage.contains(&hash))
            }
        };
        let in_running = if self.running == Owner::Own { 0 } else { sequence.contents().common_prefix(wanted) };
        let at_hand = sequence.rewindable(in_running);
        // Copying a token's entries is this many times faster than computing them, at the least.
        let speedup = if sequence.network().backend.device == Device::Cpu { 64 } else { 2 };
        let best = (self.parked.iter().enumerate())
            .filter(|(_, it)| it.owner != Owner::Own)
            .map(|(index, it)| (it.contents.common_prefix(wanted), index))
            .filter(|&(shared, index)| {
                let (Parked { owner, contents, .. }, gain) = (&self.parked[index], shared.saturating_sub(at_hand));
                gain > 0 && (goes_on(*owner, shared) || gain * speedup >= contents.tokens().len())
            })
            .max();
        let (shared, owner) = best.map_or((in_running, self.running), |(shared, at)| (shared, self.parked[at].owner));
        let is_continued = goes_on(owner, shared);
        let source = best.map(|(_, at)| if is_continued { self.parked.remove(at) } else { self.parked[at].clone() });
        let prompt_tokens = wanted.tokens().len();
        // A request that is only repeated has not made a conversation.
        let has_come_back = is_continued
            && matches!(owner, Owner::Shared { prompt_tokens: before, has_come_back, .. } if has_come_back || before < prompt_tokens);
        let budget = self.budget_for(sequence, prompt_tokens + REPLY_ROOM);
        if source.is_some() || !is_continued {
            self.park(sequence, budget, job);
        }
        self.shrink_to(budget, MOST_PARKED);
        if self.running == Owner::Own {
            sequence.rewind(0);
        }
        if let Some(source) = source {
            restore(sequence, source, job);
        }
        self.running = Owner::Shared { messages: lineage.last().copied(), prompt_tokens, has_come_back };
    }

    /// Gives `sequence` the engine's own cache again. Returns false if that has been lost, and the sequence is empty.
    pub fn switch_to_own(&mut self, sequence: &mut Sequence, job: &mut Job<'_>) -> bool {
        if self.running == Owner::Own {
            return true;
        }
        let own = self.parked.iter().position(|it| it.owner == Owner::Own).map(|index| self.parked.remove(index));
        self.park(sequence, self.budget_for(sequence, 0), job);
        self.running = Owner::Own;
        sequence.rewind(0);
        own.is_some_and(|own| restore(sequence, own, job))
    }

    fn held_bytes(&self) -> u64 {
        self.parked.iter().map(|it| it.bytes.len() as u64).sum()
    }

    /// The budget, less what other programs have taken since the load, if the sequence is to grow to so many `tokens`.
    fn budget_for(&self, sequence: &Sequence, tokens: usize) -> u64 {
        let spare = sequence.spare_bytes(tokens).unwrap_or(i64::MAX);
        self.held_bytes().saturating_add_signed(spare).min(self.budget)
    }

    fn park(&mut self, sequence: &Sequence, budget: u64, job: &mut Job<'_>) {
        let tokens = sequence.tokens().len();
        if tokens == 0 {
            return;
        }
        let size = sequence.network().cache_bytes(tokens);
        let mut bytes = Vec::new();
        let exported = match budget.checked_sub(size) {
            None => Err(format!("it takes {}, and there is room for {}", format_bytes(size), format_bytes(budget))),
            // A conversation that has not come back may only displace others of its kind.
            Some(room) if !self.is_worth_room(room) => Err("conversations that have gone on need its room".to_owned()),
            Some(room) => {
                self.shrink_to(room, MOST_PARKED - 1);
                let reserved = bytes.try_reserve_exact(size as usize).map_err(|error| error.to_string());
                reserved.and_then(|()| sequence.export_cache(&mut bytes).map_err(|error| error.to_string()))
            }
        };
        match exported {
            Ok(()) => {
                bytes.shrink_to_fit();
                self.parked.push(Parked {
                    owner: self.running,
                    contents: sequence.contents().clone(),
                    bytes: bytes.into(),
                });
            }
            Err(reason) => job.report(not_kept(tokens, &reason)),
        }
    }

    /// Whether each parked cache is among those that go last.
    fn protected(&self) -> Vec<bool> {
        let mut left = MOST_PROTECTED;
        let mut is_protected = |it: &Parked| match it.owner {
            Owner::Own => true,
            Owner::Shared { has_come_back, .. } => {
                has_come_back && left.checked_sub(1).map(|rest| left = rest).is_some()
            }
        };
        let mut protected: Vec<_> = self.parked.iter().rev().map(&mut is_protected).collect();
        protected.reverse();
        protected
    }

    /// Whether the running cache should be parked, if that leaves only `room` for the others.
    fn is_worth_room(&self, room: u64) -> bool {
        let protected = self.parked.iter().zip(self.protected()).filter(|(_, is_protected)| *is_protected);
        let fits_beside = protected.map(|(it, _)| it.bytes.len() as u64).sum::<u64>() <= room;
        fits_beside || !matches!(self.running, Owner::Shared { has_come_back: false, .. })
    }

    fn shrink_to(&mut self, bytes: u64, count: usize) {
        while self.held_bytes() > bytes || self.parked.len() > count {
            let unprotected = self.protected().iter().position(|is_protected| !is_protected);
            let shared = || self.parked.iter().position(|it| it.owner != Owner::Own);
            self.parked.remove(unprotected.or_else(shared).unwrap_or(0));
        }
    }
}

/// Returns whether it worked. If not, the sequence is empty.
fn restore(sequence: &mut Sequence, parked: Parked, job: &mut Job<'_>) -> bool {
    let tokens = parked.contents.tokens().len();
    let imported = sequence.import_cache(parked.contents, &mut parked.bytes.as_slice());
    imported.map_err(|error| job.report(not_kept(tokens, &error.to_string()))).is_ok()
}

fn not_kept(tokens: usize, reason: &str) -> Diagnostic {
    let message =
        format!("The KV cache of a conversation of {tokens} tokens is dropped: {reason}. It will be read again.");
    Diagnostic::new(Code::CacheNotSaved, "cache", message, "A shorter context leaves more memory for such caches.")
}
