//! `sconce setup`.

use std::io::{self, IsTerminal};

use sconce_protocol::{Code, Diagnostic};
use sconce_session::{CompilerOffer, format};
use serde_json::json;

use super::runner::Runner;
use super::{CommandError, console};
use crate::cli::{Setup, SetupTarget};
use crate::nvrtc::{self, Download};

pub async fn run(runner: &mut Runner<'_>, arguments: &Setup) -> Result<(), CommandError> {
    let SetupTarget::Cuda = arguments.target;
    let setup = runner.blocking(|_, _| Ok(nvrtc::setup()?)).await?;
    runner.console.record(json!({"gpu": setup.gpu, "downloaded_bytes": 0}));
    let reason = match &setup.nvrtc {
        Ok(version) => {
            return runner
                .console
                .print(&format!("The {} is ready, with NVRTC {version}. Nothing was downloaded.\n", setup.gpu));
        }
        Err(reason) => reason,
    };
    let download = Download::for_this_machine(&setup)?;
    let (CompilerOffer { name, bytes, source, licence }, folder) = (download.offer(), download.folder());
    runner.console.tell(&format!(
        "The {} cannot be used yet: {reason}.\n  Download  {name}, {}\n  From      {source}\n  Into      {}\n  \
         Licence   NVIDIA's, at {licence}",
        setup.gpu,
        format::bytes(bytes),
        folder.display()
    ));
    if !arguments.yes {
        confirm(runner).await?;
    }
    let install = move |control: &_, emit: &dyn Fn(_)| {
        download.run(control, emit)?;
        Ok(nvrtc::require_usable()?)
    };
    runner.blocking(install).await?;
    runner.console.record(json!({"downloaded_bytes": bytes, "path": folder.display().to_string()}));
    runner.console.print(&format!("Installed {name}. Models now run on the {}.\n", setup.gpu))
}

async fn confirm(runner: &mut Runner<'_>) -> Result<(), CommandError> {
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        let message = "The download needs your consent, and there is no terminal to ask on. Nothing was downloaded.";
        let hint = "To agree, run `sconce setup cuda --yes`.";
        return Err(CommandError::Usage(Diagnostic::new(Code::InputInvalid, "command line", message, hint)));
    }
    console::to_stderr("Download it under that licence? [y/N] ");
    let answer = runner.blocking(|_, _| Ok(io::stdin().lines().next().and_then(Result::ok))).await?;
    if answer.is_some_and(|answer| matches!(&answer.trim().to_lowercase()[..], "y" | "yes")) {
        return Ok(());
    }
    runner.console.tell("Nothing was downloaded.");
    Err(CommandError::Failed)
}
