//! Accepts connections, and limits how many there are and how slow each may be.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use sconce_protocol::{Code, Diagnostic};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;

use super::log::Log;
use super::routes::Routes;

/// Further connections wait to be accepted. It is well under macOS's limit of 256 open files.
const MOST_CONNECTIONS: usize = 128;
const MOST_HEADER_BYTES: usize = 64 << 10;
/// How long a connection may take over a request's headers, or stay unused between requests.
const HEADER_TIME: Duration = Duration::from_secs(30);
/// How long a client may leave its reply unread.
const WRITE_TIME: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub async fn accept(listener: TcpListener, routes: Arc<Routes>, log: Log) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let routes = routes.clone();
                tokio::spawn(async move {
                    serve(stream, &routes).await;
                    drop(place);
                });
            }
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                let message = format!("A connection could not be accepted: {error}.");
                log.diagnostic(Diagnostic::new(Code::ServeFailed, "server", message, "Raise the limit on open files."));
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}

async fn serve(stream: TcpStream, routes: &Routes) {
    // Without this, each token would wait for the acknowledgement of the one before.
    let _ = stream.set_nodelay(true);
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(WRITE_TIME));
    let service = service_fn(|request| async { Ok::<_, Infallible>(routes.answer(request).await) });
    // An error is the client's leaving, its slowness or its broken HTTP, which hyper has answered if it could.
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIME)
        .max_header_size(MOST_HEADER_BYTES)
        .serve_connection(TokioIo::new(Box::pin(stream)), service)
        .await;
}
