//! The client of MCP servers, on the official SDK: it starts a server, follows its list of tools, and stops it.

mod connection;
mod content;
mod entry;
mod file;
mod http;
mod link;
mod listing;
mod secrets;
mod stdio;
mod variables;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{ClientCapabilities, ClientConfig, Implementation, ProtocolVersion, SubscriptionFilter};
use rmcp::service::{ClientInitializeError, NotificationContext, RunningService};
use rmcp::{ClientHandler, ClientLifecycleMode, ClientServiceExt, Peer, RoleClient};
use sconce_protocol::Tool;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

pub use self::connection::Connection;
pub use self::entry::Entry;
use self::entry::Transport;
pub use self::file::read_entries;
use self::link::Link;
pub use self::link::Problem;

/// The least time between two readings of a server's list of tools.
const LISTING_PAUSE: Duration = Duration::from_millis(250);
/// The wait before a subscription to changes is made again.
const SUBSCRIPTION_PAUSE: Duration = Duration::from_secs(5);
/// How long an HTTP server has to hear that its session is over.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Update {
    /// The server is ready, or its tools have changed. They have the server's own names.
    Tools(Connection, Vec<Tool>),
    /// Something that the server offers is not used.
    Warning(Problem),
    Failed(Problem),
}

/// Runs a server until it fails or the sender of `stop` is dropped. It has `patience` to start, and to list its tools.
pub async fn serve(
    entry: &Entry,
    own_program: &Path,
    patience: Duration,
    mut stop: oneshot::Receiver<()>,
    report: &(impl Fn(Update) + Sync),
) {
    let transport = match &entry.transport {
        Ok(transport) => transport,
        Err(problem) => return report(Update::Failed(problem.clone())),
    };
    // The handshake comes first. Most servers know it, and an old one may hang or crash on a request before it.
    let discover = ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::V_2026_07_28] };
    let mut refusal: Option<Problem> = None;
    for lifecycle in [ClientLifecycleMode::Initialize, discover] {
        let link = Link::new(entry.secrets.clone());
        let mut session = Session { link: link.clone(), patience, service: None, pump: None };
        let failure = tokio::select! {
            biased;
            _ = &mut stop => None,
            problem = link.failed() => Some(Failure::Other(problem)),
            Err(failure) = session.run(transport, own_program, lifecycle, report) => Some(failure),
        };
        let problem = match (failure, refusal.take()) {
            (None, _) => None,
            (Some(Failure::Refused(problem)), None) => {
                refusal = Some(problem);
                None
            }
            // A server that knows neither way has given its reason the first time.
            (Some(Failure::Refused(_)), Some(problem)) | (Some(Failure::Other(problem)), _) => Some(problem),
        };
        if let Some(problem) = problem {
            link.fail(problem);
            report(Update::Failed(link.failed().await));
        }
        session.close().await;
        if refusal.is_none() {
            return;
        }
    }
}

enum Failure {
    /// The server answered the first request with an error, so it may speak another version of the protocol.
    Refused(Problem),
    Other(Problem),
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Other(problem)
    }
}

struct Session {
    link: Link,
    patience: Duration,
    service: Option<RunningService<RoleClient, Client>>,
    /// The task that owns a stdio server's process.
    pump: Option<JoinHandle<()>>,
}

impl Session {
    async fn run(
        &mut self,
        transport: &Transport,
        own_program: &Path,
        lifecycle: ClientLifecycleMode,
        report: &(impl Fn(Update) + Sync),
    ) -> Result<Infallible, Failure> {
        let changed = Arc::new(Notify::new());
        let client = Client { changed: changed.clone() };
        let started = match transport {
            Transport::Stdio(program) => {
                let (pipes, pump) = stdio::start(program, own_program, self.link.clone())?;
                self.pump = Some(pump);
                timeout(self.patience, client.serve_with_lifecycle(pipes, lifecycle)).await
            }
            Transport::Http(endpoint) => {
                let transport = http::transport(endpoint, self.link.clone());
                timeout(self.patience, client.serve_with_lifecycle(transport, lifecycle)).await
            }
        };
        let service = started.map_err(|_| self.late("start"))?.map_err(explain)?;
        let peer = self.service.insert(service).peer().clone();
        tokio::select! {
            never = subscribe(&peer, &changed) => match never {},
            problem = self.follow_tools(&peer, &changed, report) => Err(problem.into()),
        }
    }

    /// Reports the tools, and again whenever they have `changed`. It returns only with a failure.
    async fn follow_tools(&self, peer: &Peer<RoleClient>, changed: &Notify, report: &impl Fn(Update)) -> Problem {
        let mut warned = Vec::new();
        loop {
            let (tools, warnings) = match timeout(self.patience, listing::list(peer)).await {
                Ok(Ok(listed)) => listed,
                Ok(Err(problem)) => return problem,
                Err(_) => return self.late("list its tools"),
            };
            for warning in warnings.iter().filter(|warning| !warned.contains(*warning)) {
                report(Update::Warning(self.link.redacted(warning.clone())));
            }
            warned = warnings;
            report(Update::Tools(Connection::new(peer.clone(), self.link.clone()), tools));
            sleep(LISTING_PAUSE).await;
            changed.notified().await;
        }
    }

    fn late(&self, task: &str) -> Problem {
        let hint =
            "If it downloads itself at its first start, try again. tool_start_seconds in config.toml sets the limit.";
        Problem::new(format!("It did not {task} within {} s.", self.patience.as_secs_f64()), hint)
    }

    async fn close(self) {
        self.link.fail(Problem::new("It was stopped.", ""));
        if let Some(mut service) = self.service {
            let _ = service.close_with_timeout(GOODBYE_TIMEOUT).await;
        }
        if let Some(pump) = self.pump {
            let _ = pump.await;
        }
    }
}

fn explain(error: ClientInitializeError) -> Failure {
    match error {
        ClientInitializeError::JsonRpcError(error) => {
            Failure::Refused(Problem::new(format!("It refused to start: {}", link::quote(&error.message)), link::CHECK))
        }
        ClientInitializeError::TransportError { error, .. } => link::transport_problem(&error).into(),
        ClientInitializeError::NoCompatibleProtocolVersion { server_supported, .. } => {
            let versions: Vec<_> = server_supported.iter().map(ProtocolVersion::as_str).collect();
            let message = format!("It speaks only other versions of MCP: {}", link::quote(&versions.join(", ")));
            Problem::new(message, "Update sconce, or the server.").into()
        }
        other => Problem::new(format!("It did not start: {}", link::quote(&other.to_string())), link::CHECK).into(),
    }
}

/// Asks to hear of changes. Without the handshake, a server tells of them only when it is asked to.
async fn subscribe(peer: &Peer<RoleClient>, changed: &Notify) -> Infallible {
    let must_ask = peer.peer_info().is_some_and(|server| {
        let has_changes = server.capabilities.tools.as_ref().is_some_and(|tools| tools.list_changed == Some(true));
        has_changes && !server.protocol_version.has_initialize()
    });
    if !must_ask {
        return std::future::pending().await;
    }
    loop {
        if let Ok(mut subscription) = peer.listen(SubscriptionFilter::builder().tools_list_changed().build()).await {
            // The list may have changed while there was no subscription.
            changed.notify_one();
            while let Ok(Some(_)) = subscription.next().await {
                changed.notify_one();
            }
        }
        sleep(SUBSCRIPTION_PAUSE).await;
    }
}

/// sconce as a server sees it. It declares no capability, so a server may not ask for the model, the user or folders.
struct Client {
    changed: Arc<Notify>,
}

impl ClientHandler for Client {
    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(ClientCapabilities::default(), Implementation::new("sconce", env!("CARGO_PKG_VERSION")))
            .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE)
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.changed.notify_one();
    }
}
