//! `/serve`: other programs share the loaded model.

use std::net::SocketAddr;

use sconce_protocol::Diagnostic;

use super::Chat;
use crate::format::plural;
use crate::{Effect, ServerNews};

/// A client that keeps failing in new ways must not bury the conversation.
const MOST_DIAGNOSTICS: usize = 30;

pub(super) struct Serving {
    address: SocketAddr,
    /// The clients' requests that are running or waiting.
    pub requests: usize,
    /// The diagnostics that have been shown. Each is shown once.
    shown: Vec<Diagnostic>,
}

impl Chat {
    pub(super) fn serve(&mut self, port: Option<u16>) -> Result<(), String> {
        if self.model.as_ref().is_some_and(|model| model.info.server.is_some()) {
            return Err("Only a model on this machine can be shared. Choose one with /model.".to_owned());
        }
        match &self.serving {
            Some(serving) if port.is_none_or(|port| port == serving.address.port()) => self.explain_serving(),
            _ => self.effects.push(Effect::Serve(port)),
        }
        Ok(())
    }

    pub(super) fn stop_serving(&mut self) -> Result<(), String> {
        self.serving.take().ok_or("The model is not being shared.")?;
        self.effects.push(Effect::StopServing);
        self.note("The model is no longer shared.");
        Ok(())
    }

    pub(super) fn server_news(&mut self, news: ServerNews) {
        match (news, &mut self.serving) {
            (ServerNews::Started(address), _) => {
                self.serving = Some(Serving { address, requests: 0, shown: Vec::new() });
                self.explain_serving();
            }
            (ServerNews::Requests(count), Some(serving)) => serving.requests = count,
            (ServerNews::Diagnostic(diagnostic), Some(serving))
                if serving.shown.len() < MOST_DIAGNOSTICS && !serving.shown.contains(&diagnostic) =>
            {
                serving.shown.push(diagnostic.clone());
                let is_last = serving.shown.len() == MOST_DIAGNOSTICS;
                let mut shown = diagnostic;
                shown.subject = format!("a client of /serve, {}", shown.subject);
                self.report(vec![shown]);
                if is_last {
                    self.note("From now on, only the clients of /serve are told of their problems.");
                }
            }
            _ => {}
        }
    }

    fn explain_serving(&mut self) {
        let Some(Serving { address, .. }) = self.serving else { return };
        self.note(format!(
            "Other programs can use the loaded model at http://{address}/v1, through OpenAI's and Anthropic's APIs. \
             /serve off stops that."
        ));
    }

    pub(super) fn serving_status(&self) -> Option<String> {
        let Serving { address, requests, .. } = self.serving.as_ref()?;
        let busy = if *requests > 0 { format!(" ({})", plural(*requests, "request")) } else { String::new() };
        Some(format!("serving :{}{busy}", address.port()))
    }
}
