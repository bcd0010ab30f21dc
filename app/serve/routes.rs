//! Takes a request from its headers to its response.

use std::convert::Infallible;
use std::sync::Arc;

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use sconce_protocol::{Code, Diagnostic};
use serde_json::{Value, json};

use super::api::{self, Fields, Parser};
use super::body;
use super::guard::Guard;
use super::log::Log;
use super::models::public_name;
use super::queue::Queue;
use super::refusal::Refusal;
use super::reply::Replying;

type Response = hyper::Response<UnsyncBoxBody<Bytes, Infallible>>;

const MODELS: &str = "/v1/models";
const POSTS: [(&str, Parser); 5] = [
    ("/v1/chat/completions", api::chat::parse),
    ("/v1/completions", api::completions::parse),
    ("/v1/responses", api::responses::parse),
    ("/v1/messages", api::messages::parse),
    ("/v1/messages/count_tokens", api::messages::parse_count),
];

pub struct Routes {
    pub guard: Guard,
    pub queue: Arc<Queue>,
    pub ignored_fields: Vec<String>,
    pub log: Log,
}

impl Routes {
    pub async fn answer(&self, request: Request<Incoming>) -> Response {
        let path = request.uri().path().trim_end_matches('/').to_owned();
        let is_anthropic = path.starts_with("/v1/messages") || request.headers().contains_key("anthropic-version");
        let origin = self.guard.check_host(request.headers()).and_then(|()| self.guard.check_origin(request.headers()));
        let allowed = origin.as_ref().ok().cloned().flatten();
        let routed = match origin {
            // A browser asks with OPTIONS, and without the key, before it lets a page send a request.
            Ok(Some(_)) if request.method() == Method::OPTIONS => Ok(preflight(request.headers())),
            Ok(_) => self.route(&path, is_anthropic, request).await,
            Err(refusal) => Err(self.refuse(&path, refusal)),
        };
        let mut response = routed.unwrap_or_else(|refusal| {
            let body = if is_anthropic { refusal.for_anthropic() } else { json!({"error": refusal.for_openai()}) };
            with_json(refusal.status, &body)
        });
        if let Some(origin) = allowed {
            response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        }
        response
    }

    /// Logs a refusal that comes before the queue, which logs its own.
    fn refuse(&self, path: &str, refusal: Refusal) -> Refusal {
        self.log.about_request(&refusal.cause);
        self.log.refused(&format!("{path:.80}"), refusal.status);
        refusal
    }

    async fn route(&self, path: &str, is_anthropic: bool, request: Request<Incoming>) -> Result<Response, Refusal> {
        let refuse = |refusal| self.refuse(path, refusal);
        self.guard.check_key(request.headers()).map_err(refuse)?;
        let post = POSTS.into_iter().find(|(own, _)| *own == path);
        let model = path.strip_prefix(MODELS).filter(|rest| rest.is_empty() || rest.starts_with('/'));
        match (request.method(), post, model) {
            (&Method::POST, Some((route, parse)), _) => {
                let replying = self.start(route, parse, request).await.map_err(refuse)?;
                respond(replying).await
            }
            (&Method::GET, _, Some(rest)) => self.models(rest.strip_prefix('/'), is_anthropic).await.map_err(refuse),
            // Clients and people open the address itself to see whether the server is there.
            (&Method::GET | &Method::HEAD, ..) if matches!(path, "" | "/v1" | "/health") => {
                Ok(with_json(StatusCode::OK, &json!({"name": "sconce", "version": env!("CARGO_PKG_VERSION")})))
            }
            (method, ..) => {
                let is_known = post.is_some() || model.is_some();
                let status = if is_known { StatusCode::METHOD_NOT_ALLOWED } else { StatusCode::NOT_FOUND };
                let hint = format!("It serves GET {MODELS}, and POST {}.", POSTS.map(|(route, _)| route).join(", "));
                let message = format!("sconce does not serve {:.16} at this path.", method.as_str());
                Err(refuse(Refusal::invalid(format!("{path:.80}"), message, &hint).with(status)))
            }
        }
    }

    async fn start(&self, route: &'static str, parse: Parser, request: Request<Incoming>) -> Result<Replying, Refusal> {
        // The place is taken before the body is read, so that the queue's limit also bounds the bodies in memory.
        let place = self.queue.enter()?;
        let mut fields = Fields::new(body::read(request).await?);
        let ignored = fields.leave_out(&self.ignored_fields);
        let name = fields.take::<String>("model")?.filter(|name| !name.is_empty());
        let is_streamed = fields.take("stream")?.unwrap_or(false);
        let (mut asked, output) = parse(&mut fields)?;
        fields.finish()?;
        asked.warnings.extend(ignored);
        let model = self.blocking(move |queue| queue.find(name)).await??;
        let name = public_name(&model.name).to_owned();
        let is_streamed = is_streamed && !asked.only_count;
        Ok(Replying::new(name, is_streamed, output, place.run(route, model, asked)))
    }

    async fn models(&self, name: Option<&str>, is_anthropic: bool) -> Result<Response, Refusal> {
        let name = name.map(|name| percent_decode_str(name).decode_utf8_lossy().into_owned());
        let one = name.is_some();
        let listing = move |queue: &Queue| {
            let wanted = name.map(|name| queue.find(Some(name))).transpose()?;
            let is_wanted = |name: &str| wanted.as_ref().is_none_or(|model| public_name(&model.name) == name);
            Ok::<Vec<_>, Diagnostic>(queue.models().into_iter().filter(|(name, _)| is_wanted(name)).collect())
        };
        let mut list = api::model_list(&self.blocking(listing).await??, is_anthropic);
        Ok(with_json(StatusCode::OK, &if one { list["data"][0].take() } else { list }))
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Queue) -> T + Send + 'static,
    ) -> Result<T, Diagnostic> {
        let queue = self.queue.clone();
        tokio::task::spawn_blocking(move || work(&queue)).await.map_err(|_| {
            Diagnostic::new(Code::InternalError, "server", "Listing the models panicked.", "Please report this bug.")
        })
    }
}

async fn respond(mut replying: Replying) -> Result<Response, Refusal> {
    if !replying.is_streamed {
        return Ok(with_json(StatusCode::OK, &replying.whole().await?));
    }
    replying.until_accepted().await?;
    let frames = futures::stream::unfold(replying, |mut replying| async {
        Some((Ok(Frame::data(Bytes::from(replying.next_events().await?))), replying))
    });
    let mut response = Response::new(StreamBody::new(frames).boxed_unsync());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}

fn with_json(status: StatusCode, body: &Value) -> Response {
    let mut response = Response::new(Full::from(body.to_string()).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn preflight(headers: &HeaderMap) -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
    if let Some(wanted) = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    response
}
