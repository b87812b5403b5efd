use std::{fs, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};

use bytes::Bytes;
use reqwest::{
    Certificate, Identity, Method,
    blocking::{ClientBuilder, RequestBuilder, Response},
    header::HeaderMap,
    redirect,
};
use serde_json::Value;

use crate::{Authority, Issued, media_type::SOCI_INDEX};

/// An HTTP client of one server.
#[derive(Clone)]
pub struct Client {
    http: reqwest::blocking::Client,
    base: String,
    headers: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Client {
    pub fn new(address: &str) -> Self {
        Self::build(format!("http://{address}"), |http| http.tls_certs_only([]))
    }

    /// Over TLS, which negotiates HTTP/2.
    pub fn secure(address: &str, trusted: &Authority, own: Option<&Issued>) -> Self {
        Self::build(format!("https://{address}"), |http| {
            let http = http.tls_certs_only(Certificate::from_pem(trusted.pem().as_bytes()));
            let pem = own.map(|own| [&own.cert, &own.key].map(|path| fs::read(path).expect("an issued file")).concat());
            pem.into_iter().fold(http, |http, pem| http.identity(Identity::from_pem(&pem).expect("PEM")))
        })
    }

    pub fn build(base: String, change: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Self {
        let http = reqwest::blocking::Client::builder().no_proxy().redirect(redirect::Policy::none());
        Self {
            http: change(http.timeout(Duration::from_secs(90))).build().expect("an HTTP client"),
            base,
            headers: Vec::new(),
        }
    }

    /// The same client, sending `user:password` as Basic.
    pub fn login(&self, login: &str) -> Self {
        self.with("authorization", &format!("Basic {}", BASE64_STANDARD.encode(login)))
    }

    pub fn base(&self) -> &str {
        &self.base
    }

    /// The same client, sending one more header.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name.into(), value.into()));
        client
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{}", self.base, path.trim_start_matches(&self.base)));
        self.headers.iter().fold(request, |request, (name, value)| request.header(name, value))
    }

    /// Returns once the headers are there.
    pub fn open(&self, path: &str) -> Response {
        self.request(Method::GET, path).send().expect("an answer")
    }

    pub fn get(&self, path: &str) -> Answer {
        Answer::to(self.request(Method::GET, path))
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer {
        Answer::to(self.request(Method::POST, path).body(body.to_string()))
    }

    pub fn head(&self, path: &str) -> Answer {
        Answer::to(self.request(Method::HEAD, path))
    }

    pub fn range(&self, path: &str, ranges: &str) -> Answer {
        self.with("range", &format!("bytes={ranges}")).get(path)
    }

    /// Asks as the snapshotter does, through every page.
    pub fn soci_indexes(&self, repository: &str, manifest: &str) -> Vec<Value> {
        let filter = SOCI_INDEX.replace('+', "%2B");
        let mut path = format!("/v2/{repository}/referrers/{manifest}?artifactType={filter}");
        for _ in 0..600 {
            let page = self.get(&path);
            if page.status == 503 && page.json().to_string().contains("has not answered yet") {
                continue;
            }
            let page = page.expect(200);
            match page.next_page() {
                Some(next) => path = next,
                None => return page.json()["manifests"].as_array().expect("a list").clone(),
            }
        }
        panic!("the referrers of {manifest} never end");
    }
}

impl Answer {
    pub fn to(request: RequestBuilder) -> Self {
        let response = request.send().expect("an answer");
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, body: response.bytes().expect("a whole body") }
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.body[..self.body.len().min(500)].escape_ascii());
        self
    }

    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().expect("an ASCII header"))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).expect("a JSON body")
    }

    /// The status and the OCI error code.
    pub fn refusal(&self) -> (u16, String) {
        let body = serde_json::from_slice::<Value>(&self.body).unwrap_or_default();
        (self.status, body["errors"][0]["code"].as_str().unwrap_or_default().to_owned())
    }

    pub fn next_page(&self) -> Option<String> {
        Some(self.header("link").strip_prefix('<')?.strip_suffix(">; rel=\"next\"")?.to_owned())
    }
}
