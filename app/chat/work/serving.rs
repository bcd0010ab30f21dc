//! Starts and stops the server that shares the chat's model.

use sconce_protocol::Diagnostic;
use sconce_ui::{Input, ServerNews};

use super::{ResultSender, Work};
use crate::config::Config;
use crate::serve::{LOOPBACK, Listener, Offer, Report};

impl Work {
    /// A server that is already running goes on if the new port cannot be had.
    pub fn serve(&mut self, port: Option<u16>) -> Result<(), Diagnostic> {
        // The file's mistakes were reported at the start.
        let mut options = Config::load().0.serve;
        options.port = port.unwrap_or(options.port);
        let listener = Listener::bind(LOOPBACK, options)?;
        let results = ResultSender(self.sender.clone());
        let report = move |report| match report {
            Report::Requests(count) => results.input(Input::Server(ServerNews::Requests(count))),
            Report::Diagnostic(diagnostic) => results.input(Input::Server(ServerNews::Diagnostic(diagnostic))),
            Report::Line(_) => {}
        };
        let server = self.server.insert(listener.serve(self.worker.client(), Offer::Loaded, report)?);
        ResultSender(self.sender.clone()).input(Input::Server(ServerNews::Started(server.address())));
        Ok(())
    }

    pub fn stop_serving(&mut self) {
        self.server = None;
    }
}
