//! Requests to the hub: whole files, which resume, and ranges of a file's start.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use engine::Source;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::{home, setting};
use super::report::Report;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(300));
/// Enough for the header of most safetensors files.
const FIRST_RANGE_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    pub report: Report,
}

impl Client {
    pub fn new(report: Report, time_to_connect: Duration) -> Result<Self> {
        let offline = setting("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        ensure!(!["1", "on", "yes", "true"].contains(&&*offline), "it is not in the cache, and HF_HUB_OFFLINE is set");
        #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .user_agent(concat!("engine-cli/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(time_to_connect))
            .timeout_per_read(PATIENCE);
        Ok(Self {
            agent: config.build().into(),
            endpoint: setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            token: setting("HF_TOKEN").or_else(|| fs::read_to_string(home().ok()?.join("token")).ok()),
            report,
        })
    }

    pub fn read(&self, path: &str) -> Result<Vec<u8>> {
        Ok(self.get(path, None)?.into_body().read_to_vec()?)
    }

    /// A file whose start is fetched as far as it is read, which suits headers. `None` if its length is not told.
    pub fn open(&self, path: String) -> Result<Option<Source>> {
        let mut start = Vec::new();
        let Some(len) = self.read_more(&path, &mut start, FIRST_RANGE_BYTES)? else { return Ok(None) };
        let client = self.clone();
        Ok(Some(Source::reader(len, move |offset, out| {
            let end = offset + out.len() as u64;
            if end > start.len() as u64 {
                client.read_more(&path, &mut start, end).map_err(|cause| io::Error::other(format!("{cause:#}")))?;
            }
            start.get(offset as usize..).unwrap_or_default().read(out)
        })))
    }

    /// Makes `start`, which holds a file's first bytes, hold them up to `end`. Returns the file's length, if the
    /// server tells it.
    fn read_more(&self, path: &str, start: &mut Vec<u8>, end: u64) -> Result<Option<u64>> {
        let response = self.get(path, Some(format!("{}-{}", start.len(), end - 1)))?;
        let len = if response.status() == StatusCode::PARTIAL_CONTENT {
            let range = response.headers().get("Content-Range").and_then(|range| range.to_str().ok());
            range.and_then(|range| range.rsplit_once('/')?.1.parse().ok())
        } else {
            // A server may ignore the range, and send the whole file. The rest of it is not read.
            start.clear();
            response.body().content_length()
        };
        let wanted = end - start.len() as u64;
        response.into_body().into_reader().take(wanted).read_to_end(start).with_context(|| path.to_owned())?;
        Ok(len)
    }

    /// `range` is in HTTP's form, such as `100-199`.
    fn get(&self, path: &str, range: Option<String>) -> Result<Response<Body>> {
        let url = format!("{}/{path}", self.endpoint.trim_end_matches('/'));
        let mut request = self.agent.get(&url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        if let Some(range) = range {
            request = request.header("Range", format!("bytes={range}"));
        }
        request.call().map_err(|cause| match cause {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
                anyhow!("{url} answers {status}; check the name, and set HF_TOKEN if the model is gated or private")
            }
            cause => anyhow!("{url}: {cause}"),
        })
    }

    /// The file appears whole or not at all, and a download that was cut off goes on where it stopped.
    pub fn save(&self, source: &str, path: &Path) -> Result<()> {
        if path.exists() {
            return Ok(());
        }
        fs::create_dir_all(path.parent().expect("it is in a snapshot"))?;
        let part_path = path.with_added_extension("part");
        let mut part = File::options().write(true).create(true).truncate(false).open(&part_path)?;
        part.lock()?;
        if path.exists() {
            return Ok(());
        }
        // One byte is fetched again, because a range that starts at the end is refused.
        let resume_at = part.metadata()?.len().saturating_sub(1);
        let response = self.get(source, (resume_at > 0).then(|| format!("{resume_at}-")))?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { resume_at } else { 0 };
        part.set_len(start)?;
        io::Seek::seek(&mut part, io::SeekFrom::Start(start))?;

        let name = path.file_name().unwrap_or_default().display().to_string();
        let total = start + response.body().content_length().unwrap_or(0);
        self.report.copy(&name, start, total, response.into_body().into_reader(), &mut part)?;
        part.sync_all()?;
        Ok(fs::rename(part_path, path)?)
    }
}
