//! The pause before a question that comes up unasked takes an answer, so that keys meant for the draft never give one.

use std::time::Duration;

use crate::Time;

/// How long the question must be on screen, without a key, before it takes an answer.
const PAUSE: Duration = Duration::from_millis(350);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Readiness {
    /// No frame has shown the question since it came up, or since the last key.
    Unseen,
    Drawn,
    QuietSince(Time),
    Ready,
}

impl Readiness {
    pub fn note_frame(&mut self) {
        if *self == Self::Unseen {
            *self = Self::Drawn;
        }
    }

    /// Times the pause. It starts at the tick after a frame, since only inputs bring the time.
    pub fn tick(&mut self, now: Time) {
        *self = match *self {
            Self::Drawn => Self::QuietSince(now),
            Self::QuietSince(since) if now.abs_diff(since) >= PAUSE => Self::Ready,
            other => other,
        };
    }
}
