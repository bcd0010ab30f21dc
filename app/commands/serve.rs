//! `sconce serve`.

use sconce_session::format;

use super::console::{self, escape_for_terminal};
use super::runner::Runner;
use super::{CommandError, usage};
use crate::cli::Serve;
use crate::config::Config;
use crate::serve::{Listener, Offer, OnDemand, Report, public_name};

pub async fn run(runner: &mut Runner<'_>, arguments: &Serve) -> Result<(), CommandError> {
    let (config, mistakes) = Config::load();
    mistakes.into_iter().for_each(|mistake| runner.console.report(mistake));
    let (flags, kernels) = (arguments.load.settings(), arguments.load.kernels());
    if arguments.model.is_none() && (flags.draft.is_some() || flags.lora.is_some()) {
        return Err(usage("--draft and --lora belong to one model. Name it, or set them in models.toml."));
    }
    let first = arguments.model.as_deref().map(|name| runner.catalogue.resolve(name)).transpose()?;
    let mut options = config.serve;
    options.port = arguments.port.unwrap_or(options.port);
    // A port that is taken should not cost the time of a load.
    let listener = Listener::bind(&arguments.host, options)?;
    if let Some(model) = &first {
        runner.files_of(model, "serving").await?;
        let report = runner.load(model, &flags, kernels).await?;
        runner.console.tell(&format::loaded(public_name(&model.name), &report));
    }
    let offer = Offer::Installed(Box::new(OnDemand { first, flags, kernels }));
    let server = listener.serve(runner.worker.client(), offer, log)?;
    runner.console.print(&format!("http://{}/v1\n", server.address()))?;
    runner.console.tell("Serving OpenAI's and Anthropic's APIs. Ctrl+C stops.");
    // A signal is how a server is meant to end.
    let _ = runner.until_interrupted(std::future::pending::<()>()).await;
    Ok(())
}

fn log(report: Report) {
    let text = match report {
        Report::Line(line) => line.replace('\n', " "),
        Report::Diagnostic(diagnostic) => console::describe(&diagnostic),
        Report::Requests(_) => return,
    };
    console::to_stderr(&format!("{} {}\n", jiff::ZonedDateTime::now().strftime("%T"), escape_for_terminal(&text)));
}
