//! Starts a program under a [keeper](super::keeper).

use std::io;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::{Ending, keeper};

/// A running program. Dropping it ends the program and all that it has started.
pub struct Process {
    /// The keeper, whose standard streams are the program's.
    pub child: tokio::process::Child,
    lifeline: UnixStream,
}

impl Process {
    /// Starts `command` with only the variables that it sets. `own_program` is sconce itself. When the program must end,
    /// it first has `grace` to do so by itself.
    pub fn spawn(own_program: &Path, command: Command, streams: [Stdio; 3], grace: Duration) -> io::Result<Self> {
        let (lifeline, far_end) = UnixStream::pair()?;
        lifeline.set_nonblocking(true)?;
        let far = far_end.as_raw_fd();
        let mut keeper = tokio::process::Command::new(own_program);
        keeper.arg(keeper::ARGUMENT).arg(far.to_string()).arg(grace.as_millis().to_string());
        keeper.arg(command.get_program()).args(command.get_args());
        keeper.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        if let Some(folder) = command.get_current_dir() {
            keeper.current_dir(folder);
        }
        let [input, output, errors] = streams;
        keeper.stdin(input).stdout(output).stderr(errors);
        // A new session has no terminal, and gets none of the signals that the terminal sends.
        // SAFETY: between fork and exec the closure calls only `setsid` and `fcntl`, which are async-signal-safe.
        unsafe {
            keeper.pre_exec(move || match libc::setsid() < 0 || libc::fcntl(far, libc::F_SETFD, 0) < 0 {
                true => Err(io::Error::last_os_error()),
                false => Ok(()),
            })
        };
        Ok(Self { child: keeper.spawn()?, lifeline })
    }

    /// Waits until the program and all that it started have ended. The wait may be dropped and begun again.
    pub async fn wait(&mut self) -> Ending {
        let status = self.child.wait().await.map_or_else(|error| error.to_string(), crate::attach::describe_exit);
        let report = serde_json::Deserializer::from_reader(&self.lifeline).into_iter().next();
        report.and_then(Result::ok).unwrap_or(Ending::Failed(format!("the process that watched it is gone ({status})")))
    }

    pub async fn end(mut self) {
        let _ = self.lifeline.shutdown(Shutdown::Write);
        self.wait().await;
    }
}
