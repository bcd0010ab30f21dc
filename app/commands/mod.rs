//! Every command but the chat.

mod ask;
mod console;
mod doctor;
mod history;
mod manage;
mod measure;
mod quantize;
mod runner;
mod serve;
mod setup;

use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};
use sconce_protocol::{Code, Diagnostic};

use self::console::Console;
pub use self::console::describe;
use self::runner::Runner;
use crate::abort::Abort;
use crate::cli::{Bench, Command, Inspect, Pull, Quantize, Score};
use crate::doctor::redact::Redactor;
use crate::models::Catalogue;

/// Why a command did not finish.
enum CommandError {
    /// The command failed, and the cause has been reported.
    Failed,
    /// The command failed, and the cause is yet to be reported.
    Refused(Diagnostic),
    Usage(Diagnostic),
    Interrupted,
    /// The reader of standard output has closed it, as `head` does.
    PipeClosed,
}

impl From<Diagnostic> for CommandError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::Refused(diagnostic)
    }
}

impl From<Abort> for CommandError {
    fn from(abort: Abort) -> Self {
        match abort {
            Abort::Cancelled => Self::Interrupted,
            Abort::Failed(diagnostic) => Self::Refused(diagnostic),
        }
    }
}

fn usage(message: impl Into<String>) -> CommandError {
    CommandError::Usage(Diagnostic::new(
        Code::InputInvalid,
        "command line",
        message,
        "`sconce help COMMAND` lists the flags.",
    ))
}

fn internal(problem: impl std::fmt::Display) -> CommandError {
    let hint = "If the machine is not short of memory or threads, this is a bug in sconce; please report it.";
    Diagnostic::new(Code::InternalError, "sconce", format!("The command could not run: {problem}."), hint).into()
}

pub fn run(command: Command) -> ExitCode {
    let mut console = Console::new(match &command {
        Command::Ask(ask) => ask.format.json,
        Command::Serve(_) => false,
        Command::Setup(setup) => setup.format.json,
        Command::History(history) => history.json,
        Command::Doctor(doctor) => doctor.format.json,
        Command::List(list) => list.format.json,
        Command::Inspect(Inspect { target, .. })
        | Command::Score(Score { target, .. })
        | Command::Bench(Bench { target, .. })
        | Command::Quantize(Quantize { target, .. })
        | Command::Pull(Pull { target, .. })
        | Command::Rm(target) => target.format.json,
    });
    console.redactor = matches!(command, Command::Doctor(_)).then(Redactor::for_this_machine);
    let runtime =
        runner::end_if_stuck().and_then(|()| tokio::runtime::Builder::new_current_thread().enable_all().build());
    let result = runtime.map_err(internal).and_then(|runtime| {
        let result = runtime.block_on(dispatch(command, &mut console));
        // After an interruption the engine or a read of standard input may still be busy.
        runtime.shutdown_background();
        result
    });
    console.finish(result)
}

async fn dispatch(command: Command, console: &mut Console) -> Result<(), CommandError> {
    let (catalogue, warnings) = Catalogue::load();
    // The doctor's output is published, and a warning about models.toml may quote a line that holds a key.
    if !matches!(command, Command::Doctor(_)) {
        warnings.into_iter().for_each(|warning| console.report(warning));
    }
    let runner = &mut Runner::start(console, catalogue)?;
    match command {
        Command::Ask(arguments) => ask::run(runner, &arguments).await,
        Command::Serve(arguments) => serve::run(runner, &arguments).await,
        Command::History(arguments) => history::run(runner, arguments),
        Command::Inspect(arguments) => measure::inspect(runner, &arguments).await,
        Command::Score(arguments) => measure::score(runner, arguments).await,
        Command::Bench(arguments) => measure::bench(runner, &arguments).await,
        Command::Setup(arguments) => setup::run(runner, &arguments).await,
        Command::Doctor(arguments) => doctor::run(runner, &arguments).await,
        Command::Pull(arguments) => manage::pull(runner, &arguments).await,
        Command::Quantize(arguments) => quantize::run(runner, &arguments).await,
        Command::List(arguments) => manage::list(runner, arguments.all),
        Command::Rm(target) => manage::remove(runner, &target.model),
    }
}

/// Prints a text that the program generates about itself, such as its man page.
pub fn print(text: std::io::Result<String>) -> ExitCode {
    let mut console = Console::new(false);
    let result = text.map_err(internal).and_then(|text| console.print(&text));
    console.finish(result)
}

/// Prints why the chat cannot start.
pub fn refuse(cause: Diagnostic) -> ExitCode {
    Console::new(false).finish(Err(cause.into()))
}

/// Prints the help, the version, or what is wrong with the arguments.
pub fn explain_usage(error: &clap::Error) -> ExitCode {
    let wants_json = std::env::args_os().take_while(|argument| argument != "--").any(|argument| argument == "--json");
    // clap calls any word after the chat's MODEL or flags a subcommand, as in `sconce run qwen3`.
    if let (ErrorKind::ArgumentConflict, Some(word)) = (error.kind(), error.get(ContextKind::InvalidSubcommand)) {
        let message = format!("'{word}' is out of place: the chat takes one MODEL, and a command comes first.");
        let hint = "Write `sconce MODEL [FLAGS]` or `sconce COMMAND [FLAGS]`. `sconce --help` lists the commands.";
        let cause = Diagnostic::new(Code::InputInvalid, "command line", message, hint);
        return Console::new(wants_json).finish(Err(CommandError::Usage(cause)));
    }
    if error.use_stderr() && wants_json {
        let text = error.to_string();
        let problem = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        return Console::new(true).finish(Err(usage(problem.split_whitespace().collect::<Vec<_>>().join(" "))));
    }
    let _ = error.print();
    ExitCode::from(if error.use_stderr() { 2 } else { 0 })
}
