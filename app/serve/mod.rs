//! The HTTP server that gives other programs the worker's models. `sconce serve` and the chat's `/serve` both start it.

mod api;
mod body;
mod connections;
mod guard;
mod log;
mod models;
mod options;
mod queue;
mod refusal;
mod reply;
mod routes;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use sconce_protocol::{Code, Diagnostic};
use tokio::sync::oneshot;

use self::guard::Guard;
use self::log::Log;
pub use self::log::Report;
pub use self::models::{Offer, OnDemand, public_name};
pub use self::options::{KEY_VARIABLE, Options};
use self::queue::Queue;
use self::routes::Routes;
use crate::worker::Client;

pub const LOOPBACK: &str = "127.0.0.1";

/// A port that is bound, and that answers nothing yet.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    guard: Guard,
    options: Options,
}

impl Listener {
    /// Binds the port. Any address but a loopback one is refused unless the environment has a key.
    pub fn bind(host: &str, options: Options) -> Result<Self, Diagnostic> {
        let subject = format!("{host}:{}", options.port);
        let refused = |error: std::io::Error| {
            let hint = "Choose another port or address. If another sconce serves there, use that one.";
            Diagnostic::new(Code::ServeFailed, &subject, format!("sconce cannot listen there: {error}."), hint)
        };
        let addresses = options::addresses(host, options.port).map_err(refused)?;
        let guard = Guard::new(host, &addresses, &options)?;
        let socket = TcpListener::bind(&addresses[..]).map_err(refused)?;
        socket.set_nonblocking(true).map_err(refused)?;
        Ok(Self { address: socket.local_addr().map_err(refused)?, socket, guard, options })
    }

    /// Starts to answer. The server has a thread of its own, so that parsing a large body never holds up the screen.
    pub fn serve(
        self,
        worker: Client,
        offer: Offer,
        report: impl Fn(Report) + Send + Sync + 'static,
    ) -> Result<Server, Diagnostic> {
        let Self { socket, address, guard, options } = self;
        let failed = |error: std::io::Error| {
            let hint = "Close other programs, or raise the limits on threads and open files.";
            Diagnostic::new(Code::ServeFailed, address.to_string(), format!("The server cannot start: {error}."), hint)
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
        let socket = {
            let _inside = runtime.enter();
            tokio::net::TcpListener::from_std(socket).map_err(failed)?
        };
        let log = Log::new(report);
        let queue = Arc::new(Queue::new(worker, offer, log.clone()));
        let routes = Routes { guard, queue: queue.clone(), ignored_fields: options.ignored_fields, log: log.clone() };
        let (stop, stopped) = oneshot::channel();
        let run = move || {
            runtime.block_on(async {
                tokio::select! {
                    () = connections::accept(socket, Arc::new(routes), log) => {}
                    () = queue.release_when_idle(options.idle) => {}
                    _ = stopped => {}
                }
            });
            runtime.shutdown_background();
        };
        let thread = thread::Builder::new().name("server".into()).spawn(run).map_err(failed)?;
        Ok(Server { address, running: Some((stop, thread)) })
    }
}

/// A running server. Dropping it closes the port and cancels its requests.
pub struct Server {
    address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
