//! Who may call. Any web page can reach a loopback port through its visitor's browser, either from its own origin or
//! by pointing its own name at 127.0.0.1, so both headers are checked.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::ensure;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;

use super::error::{ApiError, Result};

#[derive(Clone, clap::Args)]
pub struct Guard {
    /// What clients must send as their bearer token. Other users can read a command line, so prefer the variable
    #[arg(long, value_name = "KEY", env = "LIBENGINE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Lets pages of this origin call, such as http://localhost:5173, or * for all; may be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    allow_origin: Vec<String>,
    /// On loopback, a name besides localhost that requests may be addressed to, such as a proxy's; may be repeated
    #[arg(long, value_name = "NAME", value_parser = |name: &str| name.parse::<Authority>())]
    allow_host: Vec<Authority>,
    #[arg(skip)]
    is_on_loopback: bool,
}

/// As browsers send it.
fn origin(text: &str) -> anyhow::Result<String> {
    let has_no_path = |uri: Uri| uri.scheme().is_some() && uri.path() == "/" && uri.query().is_none();
    ensure!(text == "*" || text.parse().is_ok_and(has_no_path), "give a scheme and a host, as in https://example.com");
    Ok(text.trim_end_matches('/').to_ascii_lowercase())
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

impl Guard {
    pub fn for_address(self, address: IpAddr) -> anyhow::Result<Self> {
        let is_token = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(self.api_key.iter().all(is_token), "the API key must be printable ASCII, with no spaces and not empty");
        ensure!(
            is_loopback(address) || self.api_key.is_some(),
            "other machines can reach {address}, so it needs an API key; set LIBENGINE_API_KEY or --api-key"
        );
        Ok(Self { is_on_loopback: is_loopback(address), ..self })
    }

    fn allows_host(&self, host: &HeaderValue) -> bool {
        let Ok(host) = Authority::try_from(host.as_bytes()) else { return false };
        let mut names = self.allow_host.iter().map(Authority::host).chain(["localhost"]);
        names.any(|name| name.eq_ignore_ascii_case(host.host()))
            || host.host().trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    }

    fn allows_origin(&self, origin: &HeaderValue) -> bool {
        self.allow_origin.iter().any(|allowed| allowed == "*" || origin == allowed)
    }
}

pub async fn check_caller(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Result<Response> {
    let headers = request.headers();
    let refuse = |message: String| Err(ApiError::new(StatusCode::FORBIDDEN, message));
    if let Some(host) = headers.get(header::HOST).filter(|host| guard.is_on_loopback && !guard.allows_host(host)) {
        return refuse(format!("the host {host:?} is not this server's; use localhost, or start it with --allow-host"));
    }
    // An image or a script is fetched without an origin.
    let is_embedded = headers.get("sec-fetch-site").is_some_and(|site| site != "none" && site != "same-origin");
    match headers.get(header::ORIGIN).or(is_embedded.then_some(&HeaderValue::from_static("null"))) {
        Some(origin) if !guard.allows_origin(origin) => {
            return refuse(format!("pages from {origin:?} may not call this server; start it with --allow-origin"));
        }
        _ => {}
    }
    Ok(next.run(request).await)
}

pub async fn check_key(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Result<Response> {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key.trim());
    if guard.api_key.as_ref().is_some_and(|key| key.as_bytes().ct_ne(given.as_bytes()).into()) {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, message));
    }
    Ok(next.run(request).await)
}
