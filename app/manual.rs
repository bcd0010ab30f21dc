//! Shell completions and the man page. Both are made from the command line's definition, so they cannot drift from it.

use std::io;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use crate::cli::Cli;

const ENVIRONMENT: [(&str, &str); 10] = [
    ("SCONCE_HOME", "One folder for all the files below."),
    ("SCONCE_NO_GPU", "If not empty, the device auto is the CPU."),
    ("SCONCE_KERNEL_CACHE", "Another folder for compiled CUDA kernels."),
    ("SCONCE_NVRTC_SOURCE", "A mirror, a folder or a file from which sconce setup cuda takes NVRTC."),
    ("HF_HUB_CACHE, HF_HOME", "Where models are downloaded to; by default ~/.cache/huggingface/hub."),
    ("HF_ENDPOINT, HF_TOKEN", "A mirror of the Hub; the token for gated and private models."),
    ("HF_HUB_OFFLINE", "If 1, no request is made of the Hub."),
    ("VISUAL, EDITOR", "The editor that Ctrl+G opens."),
    ("SHELL", "The shell in which the chat runs a !command."),
    ("NO_COLOR", "If not empty, no colour is sent."),
];

const FILES: [(&str, &str); 3] = [
    ("~/.config/sconce/", "config.toml, models.toml, themes/ and personas/."),
    ("~/.local/share/sconce/", "The conversations of the chat and of ask, in history.sqlite."),
    ("~/.cache/sconce/", "What models have read of them, which makes resuming quick, and compiled CUDA kernels."),
];

pub fn completions(shell: Shell) -> io::Result<String> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sconce", &mut script);
    String::from_utf8(script).map_err(io::Error::other)
}

/// Renders the man page, which has a section for each command.
pub fn man_page() -> io::Result<String> {
    let mut program = Cli::command().disable_help_subcommand(true);
    program.build();
    let mut head = Vec::new();
    let man = Man::new(program.clone()).source(concat!("sconce ", env!("CARGO_PKG_VERSION")));
    man.render_title(&mut head)?;
    man.render_name_section(&mut head)?;

    let mut page = String::from_utf8(head).map_err(io::Error::other)? + &usage(&program)?;
    for command in program.get_subcommands() {
        let title = format!("sconce {}", command.get_name());
        page += &section(&title, command)?;
        for action in command.get_subcommands() {
            page += &section(&format!("{title} {}", action.get_name()), action)?;
        }
    }
    let mut end = Roff::new();
    definitions(end.control("SH", ["ENVIRONMENT"]), &ENVIRONMENT);
    definitions(end.control("SH", ["FILES"]).text([roman("On Linux:")]), &FILES);
    Ok(page + &end.render())
}

fn section(title: &str, command: &Command) -> io::Result<String> {
    let about = roman(format!("{}.", command.get_about().unwrap_or_default()));
    let heading = Roff::new().control("SH", [title.to_uppercase().as_str()]).text([about]).render();
    Ok(heading + &usage(command)?.replace("\n.SH ", "\n.SS "))
}

/// Renders a command's synopsis, flags and examples.
fn usage(command: &Command) -> io::Result<String> {
    let (man, mut text) = (Man::new(command.clone()), Vec::new());
    man.render_synopsis_section(&mut text)?;
    man.render_options_section(&mut text)?;
    if let Some(help) = command.get_after_help() {
        let mut examples = Roff::new();
        examples.control("SH", ["USE"]).control("nf", []);
        for line in help.to_string().lines() {
            examples.text([roman(line)]);
        }
        examples.control("fi", []).to_writer(&mut text)?;
    }
    String::from_utf8(text).map_err(io::Error::other)
}

fn definitions(roff: &mut Roff, entries: &[(&str, &str)]) {
    for (name, meaning) in entries {
        roff.control("TP", []).text([bold(*name)]).text([roman(*meaning)]);
    }
}
