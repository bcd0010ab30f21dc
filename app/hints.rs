//! Puts the program's flags and commands into the engine's hints, which name none.

use sconce_engine::REPORT_IT;
use sconce_protocol::{Code, Diagnostic, Event, HintPhrase};

use crate::nvrtc::Package;

/// The program's words for the engine's request to report a GPU's fault.
const REPORT_WITH_DOCTOR: &str =
    "Please report this, with all of the message, the model's name and the output of `sconce doctor`.";

/// Returns `event` with the program's words in its diagnostic, if it has one.
pub fn reword_event(event: Event) -> Event {
    if let Event::Diagnostic(diagnostic) = event { Event::Diagnostic(reword(diagnostic)) } else { event }
}

pub fn reword(mut diagnostic: Diagnostic) -> Diagnostic {
    diagnostic.hint = HintPhrase::reword(&diagnostic.hint, words).replace(REPORT_IT, REPORT_WITH_DOCTOR);
    // A GPU that has failed gives its advice in the message. Other messages may quote the user's text.
    if diagnostic.code == Code::DeviceFailed {
        diagnostic.message = HintPhrase::reword(&diagnostic.message, words);
    }
    diagnostic
}

/// Whether a reworded diagnostic says that the GPU lacks only NVRTC.
pub fn asks_for_compiler(diagnostic: &Diagnostic) -> bool {
    diagnostic.hint.starts_with(&words(HintPhrase::GetCompiler))
}

fn words(phrase: HintPhrase) -> String {
    let words = match phrase {
        HintPhrase::CpuDevice => "--device cpu",
        HintPhrase::CpuOrAutoDevice => "--device cpu or auto",
        HintPhrase::FastKernels => "--kernels fast",
        HintPhrase::ReferenceKernels => "--kernels reference",
        HintPhrase::Threads => "--threads",
        HintPhrase::Context => "--context",
        HintPhrase::ContextOf(tokens) => return format!("--context {tokens}, or /set context {tokens}"),
        HintPhrase::WhereToSetContext => "--context, or /set context",
        HintPhrase::WhereToSetThinkBudget => "--think-budget, or /think N",
        HintPhrase::Continue => "In the chat, /continue",
        HintPhrase::Retry => "Ask again (in the chat, /retry)",
        HintPhrase::Reload => "load the model again: in the chat, with /model",
        HintPhrase::Download => "fetch the model with `sconce pull`",
        HintPhrase::RepairDownload => "`sconce pull MODEL`",
        HintPhrase::ConnectToServer => "add its url to models.toml",
        HintPhrase::ShowPrompt => "`sconce ask --dry-run`",
        HintPhrase::ShowLoadReport => "`sconce inspect`",
        HintPhrase::AsAdapter => "with --lora (in the chat, /set lora PATH)",
        HintPhrase::AskForReply => "Use `sconce ask` or the chat, which shows",
        HintPhrase::Quantize => "quantize it with `sconce quantize MODEL --to q4_k_m`, or in the picker",
        HintPhrase::GetCompiler if Package::exists_for_this_machine() => "Run `sconce setup cuda` to download NVRTC",
        HintPhrase::GetCompiler => return phrase.to_string(),
    };
    words.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hints_get_the_programs_words_and_quoted_text_does_not() {
        let hint = format!("Use {}. Or fewer {}.", HintPhrase::ContextOf(4096), HintPhrase::Threads);
        let reworded = reword(Diagnostic::new(Code::ContextTrimmed, "context", &hint, &hint));
        assert_eq!(reworded.hint, "Use --context 4096, or /set context 4096. Or fewer --threads.");
        assert_eq!(reworded.message, hint);
    }
}
