//! The doctor's report, and its text.

use std::fmt::{self, Display, Formatter};

use sconce_engine::GpuDescription;
use sconce_protocol::{Device, Diagnostic};
use sconce_session::format;
use serde::Serialize;

use super::machine::Machine;
use super::redact::Redactor;
use super::trial::{FEW_TOKENS, TIMED_PROMPT, TIMED_REPLY};
use super::verdict::{BOUND, Check, Verdict};
use crate::commands::describe;
use crate::hints;

#[derive(Serialize)]
pub struct Report {
    pub machine: Machine,
    pub gpu: Option<GpuDescription>,
    /// Why no GPU is checked.
    pub gpu_absence: Option<&'static str>,
    /// What the search for a GPU has reported.
    pub gpu_diagnostics: Vec<Diagnostic>,
    pub checks: Vec<Check>,
    pub is_complete: bool,
}

impl Report {
    pub fn failures(&self) -> usize {
        self.checks.iter().filter(|check| check.has_failed()).count()
    }

    /// Whether a GPU that was named is missing, or the search for one has crashed.
    pub fn lacks_its_gpu(&self) -> bool {
        self.gpu_diagnostics.iter().any(Diagnostic::is_error)
    }

    /// Puts the program's words into the diagnostics, and takes all that is personal out.
    pub fn prepare_to_publish(&mut self, redactor: &Redactor) {
        let of_checks = self.checks.iter_mut().flat_map(|check| &mut check.diagnostics);
        for diagnostic in of_checks.chain(&mut self.gpu_diagnostics) {
            *diagnostic = redactor.diagnostic(hints::reword(diagnostic.clone()));
        }
    }

    pub fn summary(&self) -> String {
        let count = self.checks.iter().filter(|check| check.result != Verdict::Interrupted).count();
        let mut summary = match self.failures() {
            0 => format!("{count} of {count} checks passed."),
            failures => format!("{failures} of {count} checks FAILED."),
        };
        if self.gpu.is_none() {
            summary += " No GPU was checked.";
        }
        if !self.is_complete {
            summary += " The run ended early.";
        }
        summary
    }

    fn write_machine(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Machine { version, system, cpu, instruction_set, threads, variables, .. } = &self.machine;
        writeln!(f, "sconce {version}\n  system     {system}")?;
        let running =
            instruction_set.as_ref().zip(*threads).map(|(set, threads)| format!(", {set}, {threads} threads"));
        writeln!(f, "  CPU        {cpu}{}", running.unwrap_or_default())?;
        let sizes = [self.machine.memory_bytes, self.machine.memory_free_bytes];
        let [total, free] = sizes.map(|bytes| bytes.map_or("unknown".into(), format::bytes));
        writeln!(f, "  memory     {total}, {free} free")?;
        if let Some(GpuDescription { device, name, working_set_bytes }) = &self.gpu {
            let room = if *device == Device::Metal { "in its working set" } else { "free" };
            writeln!(f, "  GPU        {name}, {} {room}", format::bytes(*working_set_bytes))?;
        }
        if let Some(absence) = self.gpu_absence {
            writeln!(f, "  GPU        not checked: {absence}")?;
        }
        for (name, value) in variables {
            writeln!(f, "  variable   {name}={value}")?;
        }
        Ok(())
    }

    fn write_checks(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut row = |[model, device, many, few, single, load, prefill, decode, result]: [&str; 9]| {
            writeln!(f, "{model:<12}{device:<9}{many:>7}{few:>8}{single:>8}{load:>9}{prefill:>9}{decode:>8}  {result}")
        };
        row(["model", "device", "many", "few", "single", "load ms", "prefill", "decode", "result"])?;
        for check in &self.checks {
            let differences = check.differences.map(|it| [it.many, it.few, it.single]);
            let [many, few, single] = differences.map_or(["-"; 3].map(String::from), |all| all.map(percent));
            let figures = [check.load_ms.map(|ms| ms as f64), check.prefill_tps, check.decode_tps];
            let [load, prefill, decode] = figures.map(|it| it.map_or("-".into(), |it| format!("{it:.0}")));
            let result = match check.result {
                Verdict::Passed if check.diagnostics.is_empty() => "ok",
                Verdict::Passed => "ok, see below",
                Verdict::Wrong => "FAILED: wrong logits",
                Verdict::FaultyKernel => "FAILED: faulty kernel",
                Verdict::RanOnCpu => "FAILED: ran on the CPU",
                Verdict::Error => "FAILED: error",
                Verdict::Crashed => "FAILED: crashed",
                Verdict::Interrupted => "interrupted",
            };
            row([&check.model.name(), &check.device, &many, &few, &single, &load, &prefill, &decode, result])?;
        }
        writeln!(
            f,
            "\nmany, few and single give the largest difference from the reference kernels' logits, in a\n\
             prompt, in a step of {FEW_TOKENS} tokens, and token by token. The bound is {}.",
            percent(BOUND)
        )?;
        if self.checks.iter().any(|check| check.decode_tps.is_some()) {
            writeln!(
                f,
                "prefill and decode are tokens a second, over {TIMED_PROMPT} and {TIMED_REPLY} tokens. Models this small \
                 do not\npredict a real model's speed, and a GPU may be the slower. `sconce bench` measures that."
            )?;
        }
        Ok(())
    }

    /// Prints each diagnostic once, under all the checks that had it.
    fn write_diagnostics(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let of_search = self.gpu_diagnostics.iter().map(|it| (it, "the search for a GPU".to_owned()));
        let of_checks = self.checks.iter().flat_map(|check| {
            check.diagnostics.iter().map(|it| (it, format!("{} on {}", check.model.name(), check.device)))
        });
        let mut grouped: Vec<(&Diagnostic, Vec<String>)> = Vec::new();
        for (diagnostic, source) in of_search.chain(of_checks) {
            match grouped.iter_mut().find(|(known, _)| *known == diagnostic) {
                Some((_, sources)) => sources.push(source),
                None => grouped.push((diagnostic, vec![source])),
            }
        }
        for (diagnostic, sources) in grouped {
            writeln!(f, "\nFrom {}:\n{}", sources.join(", "), describe(diagnostic))?;
        }
        Ok(())
    }
}

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_machine(f)?;
        writeln!(f)?;
        self.write_checks(f)?;
        self.write_diagnostics(f)?;
        writeln!(f, "\n{}", self.summary())
    }
}
