//! A thread that repeats an action while the GPU has recently been used, and otherwise sleeps.

use std::io;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

/// The thread ends when this is dropped.
pub struct Heartbeat(SyncSender<()>);

impl Heartbeat {
    /// After each call of [`Self::renew`], `beat` is called `beats` times, once in each `period`.
    pub fn start(period: Duration, beats: usize, beat: impl Fn() + Send + 'static) -> io::Result<Self> {
        let (sender, renewals) = sync_channel(1);
        thread::Builder::new().name("metal-heartbeat".into()).spawn(move || {
            while renewals.recv().is_ok() {
                let mut left = beats;
                while left > 0 {
                    match renewals.recv_timeout(period) {
                        Ok(()) => left = beats,
                        Err(RecvTimeoutError::Timeout) => {
                            beat();
                            left -= 1;
                        }
                        Err(RecvTimeoutError::Disconnected) => return,
                    }
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn renew(&self) {
        // A full channel already holds a renewal.
        let _ = self.0.try_send(());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn it_beats_after_each_renewal_and_ends_with_its_owner() {
        let (sender, beats) = channel();
        let heartbeat = Heartbeat::start(Duration::from_millis(1), 3, move || sender.send(()).unwrap()).unwrap();
        for _ in 0..2 {
            heartbeat.renew();
            assert_eq!(beats.iter().take(3).count(), 3);
            assert_eq!(beats.recv_timeout(Duration::from_millis(20)), Err(RecvTimeoutError::Timeout));
        }
        drop(heartbeat);
        assert_eq!(beats.iter().count(), 0);
    }
}
