//! `sconce inspect`, `score` and `bench`, which load a model and report on it.

use std::fmt::Write;
use std::fs::File;

use sconce_protocol::{BenchPlan, Device, LoadReport, Outcome, Request, ScoreInput};
use sconce_session::format;
use serde_json::json;

use super::ask::messages;
use super::runner::Runner;
use super::{CommandError, usage};
use crate::cli::{Bench, Inspect, Score};
use crate::models::{Model, Source, Stopwatch};
use crate::{files, memory};

pub async fn inspect(runner: &mut Runner<'_>, arguments: &Inspect) -> Result<(), CommandError> {
    runner.console.record(json!({"loaded": false}));
    let model = runner.catalogue.resolve(&arguments.target.model)?;
    let report = runner.load(&model, &arguments.load.settings(), arguments.load.kernels()).await?;
    runner.console.record(json!({"loaded": true}));
    let text = if let Source::Server(server) = &model.source {
        let facts = json!({"architecture": report.architecture, "device": "server", "context": report.context});
        runner.console.record(facts);
        runner.console.record(json!({"url": server.url, "model": report.format, "tools": report.tools}));
        format!("Connected to {} · {} at {}\n", model.label(), report.format, server.url)
    } else {
        runner.console.record(json!(report));
        describe(&model, &report)
    };
    runner.console.print(&text)
}

fn describe(model: &Model, report: &LoadReport) -> String {
    let LoadReport { architecture, layers, device, threads, instruction_set, memory, .. } = report;
    let reasoning = match (report.reasons, report.reasons_by_default) {
        (false, _) => "no",
        (true, true) => "yes",
        (true, false) => "with --think on",
    };
    let effort = if report.reasoning_effort { ", with low, medium or high effort" } else { "" };
    let [weights, cache, working] = [memory.weights_bytes, memory.cache_bytes, memory.working_bytes].map(format::bytes);
    let running = match device {
        Device::Metal => "shaders checked".into(),
        Device::Cuda if report.division.is_none_or(|it| it.on_cpu().is_none()) => "kernels checked".into(),
        _ => format!("{threads} threads"),
    };
    let placed = format::division(report).map(|division| format!("\n  placed     {division}")).unwrap_or_default();
    let lines = [
        format!("Loaded {} in {} ms", model.label(), report.load_ms),
        format!("  model      {architecture}, {layers} layers · {}", report.format),
        format!("  device     {}, {running} · {instruction_set}", format::device(report)),
        format!("  memory     weights {weights} + cache {cache} + working {working}{placed}"),
        format!("  context    {} of {}", format::count(report.context), format::count(report.context_limit)),
        format!("  reasoning  {reasoning}{effort}"),
        format!("  pictures   {}", format::vision(report)),
        format!("  tools      {}", if report.tools { "yes" } else { "no, its chat template takes none" }),
    ];
    let sampling = format::sampling(report).map(|sampling| format!("  sampling   {sampling}"));
    let drafter = report.drafter.as_ref().map(|drafter| format!("  drafter    {drafter}"));
    let adapter = format::adapter(report).map(|adapter| format!("  adapter    {adapter}"));
    lines.into_iter().chain(adapter).chain(drafter).chain(sampling).map(|line| line + "\n").collect()
}

pub async fn score(runner: &mut Runner<'_>, arguments: Score) -> Result<(), CommandError> {
    let input = match (arguments.text_file, arguments.messages) {
        (_, Some(path)) => {
            let reminder = format!("Waiting for the end of {}.", path.display());
            let (messages, unread) = runner.read(reminder, move || messages::read(&path)).await?;
            unread.into_iter().for_each(|warning| runner.console.report(warning));
            ScoreInput::Messages { messages, options: Box::default() }
        }
        (Some(path), None) => {
            let reminder = format!("Waiting for the end of {}.", path.display());
            let read =
                move || File::open(&path).and_then(files::read_input).map_err(|it| files::read_failed(&path, it));
            ScoreInput::Text(runner.read(reminder, read).await?)
        }
        _ if arguments.tokens.len() < 2 => return Err(usage("--tokens needs two ids or more.")),
        _ => ScoreInput::Tokens(arguments.tokens),
    };
    let model = runner.catalogue.resolve(&arguments.target.model)?;
    runner.files_of(&model, "scoring").await?;
    let tokens = if let ScoreInput::Tokens(tokens) = &input { tokens.len() } else { 0 };
    runner.load_for(tokens, &model, &arguments.load.settings(), arguments.load.kernels()).await?;
    let handle = runner.worker.send(Request::Score { input, chunk: arguments.chunk });
    let (tokens, logprobs) = match runner.outcome(&handle).await? {
        Outcome::Scored { tokens, logprobs } => (tokens, logprobs),
        other => return Err(other.into()),
    };
    let perplexity = (-logprobs.iter().sum::<f64>() / logprobs.len() as f64).exp();
    runner.console.record(json!({"tokens": tokens, "logprobs": logprobs, "perplexity": perplexity}));

    let mut text = String::from("  token  log-probability\n");
    for (token, logprob) in tokens.iter().skip(1).zip(&logprobs) {
        let _ = writeln!(text, "{token:>7}  {logprob:>15.4}");
    }
    runner.console.print(&format!("{text}perplexity {perplexity:.4} over {} tokens\n", logprobs.len()))
}

pub async fn bench(runner: &mut Runner<'_>, arguments: &Bench) -> Result<(), CommandError> {
    let mut plan = BenchPlan::default();
    (plan.prompt, plan.generate) = (arguments.prompt, arguments.generate);
    (plan.depth, plan.repeats) = (arguments.depth, arguments.repeats);
    plan.step = arguments.step;
    let model = runner.catalogue.resolve(&arguments.target.model)?;
    let mut settings = arguments.load.settings();
    let needed = plan.depth + plan.prompt.max(plan.generate + 1);
    settings.context = settings.context.or(model.settings().context.map(|context| context.max(needed)));

    runner.files_of(&model, "a benchmark").await?;
    let report = runner.load_for(needed, &model, &settings, arguments.load.kernels()).await?;
    let LoadReport { device, threads, load_ms, .. } = report;
    let handle = runner.worker.send(Request::Bench(plan));
    let rates = match runner.outcome(&handle).await? {
        Outcome::Benched(rates) => rates,
        other => return Err(other.into()),
    };
    let peak = memory::peak();
    // The picker shows the speed of a reply in a new conversation.
    if let Some(rate) = rates.decode_tps.filter(|_| arguments.step == 1 && arguments.depth == 0)
        && let Some(stopwatch) = Stopwatch::new(&model, &report)
        && let Err(failure) = stopwatch.record_benchmark(arguments.generate, rate)
    {
        runner.console.tell(&format!("The picker will not show this speed. {}: {}", failure.subject, failure.message));
    }
    runner.console.record(json!({
        "device": device, "threads": threads, "load_ms": load_ms,
        "prefill_tps": rates.prefill_tps, "decode_tps": rates.decode_tps, "peak_memory_bytes": peak,
    }));

    let steps = if arguments.step > 1 { format!(", {} in each step", arguments.step) } else { String::new() };
    let lines = [
        Some(format!("{} · {}, {threads} threads · loaded in {load_ms} ms\n", model.label(), format::device(&report))),
        format::adapter(&report).map(|adapter| format!("  adapter      {adapter}\n")),
        rates.prefill_tps.map(|rate| format!("  prefill      {rate:.1} tok/s over {} tokens\n", arguments.prompt)),
        rates
            .decode_tps
            .map(|rate| format!("  decode       {rate:.1} tok/s over {} tokens{steps}\n", arguments.generate)),
        peak.map(|bytes| format!("  peak memory  {}\n", format::bytes(bytes))),
    ];
    runner.console.print(&lines.into_iter().flatten().collect::<String>())
}
