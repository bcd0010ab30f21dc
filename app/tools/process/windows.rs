//! Starts a program on Windows. There is no keeper, so the program outlives a sconce that is killed, unless it ends with
//! its input.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::Ending;

const CREATE_NO_WINDOW: u32 = 0x0800_0000;

pub fn isolate() {}

pub struct Process {
    pub child: tokio::process::Child,
    grace: Duration,
}

impl Process {
    pub fn spawn(_own_program: &Path, command: Command, streams: [Stdio; 3], grace: Duration) -> io::Result<Self> {
        let variables: Vec<_> =
            command.get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned()))).collect();
        let mut command = tokio::process::Command::from(command);
        let [input, output, errors] = streams;
        command.env_clear().envs(variables).stdin(input).stdout(output).stderr(errors);
        Ok(Self { child: command.creation_flags(CREATE_NO_WINDOW).kill_on_drop(true).spawn()?, grace })
    }

    pub async fn wait(&mut self) -> Ending {
        self.child
            .wait()
            .await
            .map_or_else(|error| Ending::Failed(error.to_string()), |status| Ending::of(status, false))
    }

    pub async fn end(mut self) {
        let _ = tokio::time::timeout(self.grace, self.child.wait()).await;
        if let Some(id) = self.child.id() {
            let _ = tokio::process::Command::new("taskkill").args(["/T", "/F", "/PID", &id.to_string()]).output().await;
        }
    }
}
