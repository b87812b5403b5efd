//! Sends one request to a registry, answering its challenges and following its redirects. Redirects are followed here
//! and not by reqwest, so that each host gets only the authorization that it asked for, and only the registry gets
//! credentials.

use std::time::Duration;

use bytes::Bytes;

use reqwest::{
    Body, Method, RequestBuilder, Response, StatusCode,
    header::{AUTHORIZATION, HeaderMap, HeaderValue, LOCATION, SERVER},
};
use tokio::time::timeout;
use url::Url;

use super::{
    Credential, Error, Remote,
    challenge::Challenge,
    document::{Document, header},
    health::RequestKind,
    pauses::Lane,
    remote::Credentials,
};
use crate::{soci::DENIED_HEADER, telemetry::trace};

pub const MAX_REDIRECTS: usize = 10;
/// The longest wait between the bytes of a body, and for any headers but a blob's. containerd waits 30 s for our
/// headers, which leaves time for one retry.
pub const SILENCE: Duration = Duration::from_secs(12);

type Answer = Result<Response, Error>;

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub method: &'a Method,
    pub headers: &'a HeaderMap,
    /// Makes a new body for each attempt.
    pub body: Option<&'a (dyn Fn() -> Body + Sync)>,
    /// The longest wait for the response's headers.
    pub patience: Duration,
}

fn silent_for(time: Duration) -> Error {
    Error::Unavailable(format!("it sent nothing for {} s", time.as_secs()))
}

pub async fn next_piece(response: &mut Response) -> Result<Option<Bytes>, Error> {
    Ok(timeout(SILENCE, response.chunk()).await.map_err(|_| silent_for(SILENCE))??)
}

impl Remote {
    /// Returns the final response after all challenges and redirects, whatever its status.
    pub(super) async fn send(&self, method: &Method, url: Url, headers: &HeaderMap) -> Answer {
        self.send_with(Message { method, headers, body: None, patience: SILENCE }, url).await
    }

    pub(super) async fn send_with(&self, message: Message<'_>, url: Url) -> Answer {
        // Some registries refuse what they do not have, and the proxy asks for referrers and their tags on a guess.
        let mut path = url.path().rsplit('/');
        let is_guess = path.next().is_some_and(|name| name.starts_with("sha256-") || name.ends_with("-soci"))
            || !matches!(path.next(), Some("manifests" | "blobs"));
        let is_telling = self.credentials == Credentials::Proxy && !self.pushes && self.is_home(&url) && !is_guess;
        let answer = Box::pin(self.send_logged_in(message, url)).await;
        match &answer {
            _ if !is_telling => {}
            Err(error @ Error::NoLogin(_)) => self.upstream.note_login(Some(error.to_string())),
            _ if self.is_refusal(&answer) => self.upstream.note_login(Some(format!(
                "it does not let the proxy read {}: its credentials are missing, wrong or expired, \
                 or there is no such repository",
                self.repository()
            ))),
            Ok(response) if response.status().is_success() => self.upstream.note_login(None),
            _ => {}
        }
        answer
    }

    async fn send_logged_in(&self, message: Message<'_>, url: Url) -> Answer {
        let ask = |credential| self.follow(message, url.clone(), credential);
        let login = &self.upstream.login;
        let credential = match &self.credentials {
            Credentials::Only(credential) => return ask(credential.clone()).await,
            // A signed URL needs no login, and must keep working when the proxy cannot get credentials.
            _ if !self.is_home(&url) => return ask(None).await,
            Credentials::Proxy => login.current().await?,
            Credentials::ClientThenProxy(client) => match ask(Some(client.clone())).await {
                answer if !self.is_refusal(&answer) => return answer,
                refusal => match login.current().await {
                    Ok(Some(own)) => Some(own),
                    _ => return refusal,
                },
            },
        };
        let answer = ask(credential.clone()).await;
        // ECR answers an expired password with a bare 403.
        if self.is_refusal(&answer)
            && let Some(renewed) = login.other_than(credential).await
        {
            return ask(Some(renewed)).await;
        }
        answer
    }

    pub async fn is_soci_proxy(&self) -> Result<bool, Error> {
        let root = self.dispatch(self.upstream.client.get(self.upstream.root()), None, SILENCE).await?;
        Ok(header(root.headers(), SERVER).is_some_and(|server| server.starts_with("soci-proxy/")))
    }

    /// Calls one of a soci-proxy's own routes, which need no login.
    pub async fn exchange(&self, method: Method, path: &str, body: Bytes) -> Result<Bytes, Error> {
        let url = self.upstream.api.join(path).map_err(Error::unusable)?;
        let headers = self.headers.as_deref().cloned().unwrap_or_default();
        let request = self.upstream.client.request(method, url).headers(headers).body(body);
        Ok(Document::read(self.dispatch(request, None, SILENCE).await?).await?.body)
    }

    /// Passes on a client's request for a manifest or a blob, and leaves it to the caller how long to wait.
    pub async fn relay(&self, method: &Method, (kind, name): (&str, &str), headers: &HeaderMap) -> Answer {
        self.send_with(
            Message { method, headers, body: None, patience: Duration::from_secs(3600) },
            self.url(kind, name),
        )
        .await
    }

    pub(super) fn is_home(&self, url: &Url) -> bool {
        url.origin() == self.upstream.api.origin()
    }

    fn is_refusal(&self, answer: &Answer) -> bool {
        match answer {
            Ok(response) => matches!(response.status().as_u16(), 401 | 403) && self.is_home(response.url()),
            Err(error) => matches!(error, Error::Denied(_)),
        }
    }

    async fn follow(&self, message: Message<'_>, mut url: Url, credential: Option<Credential>) -> Answer {
        for _ in 0..=MAX_REDIRECTS {
            let credential = credential.as_ref().filter(|_| self.is_home(&url));
            let response = self.send_authorized(message, &url, credential).await?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let target = header(response.headers(), LOCATION).and_then(|location| url.join(location).ok());
            url = target.ok_or_else(|| Error::unusable("a redirect has no valid target"))?;
        }
        Err(Error::unusable(format!("more than {MAX_REDIRECTS} redirects")))
    }

    async fn send_authorized(&self, message: Message<'_>, url: &Url, credential: Option<&Credential>) -> Answer {
        let (client, challenges) = (&self.upstream.client, &self.upstream.tokens.challenges);
        let send = |authorization: Option<HeaderValue>| {
            let mut headers = message.headers.clone();
            headers.extend(self.headers.iter().filter(|_| self.is_home(url)).flat_map(|own| HeaderMap::clone(own)));
            headers.extend(authorization.map(|value| (AUTHORIZATION, value)));
            let request = client.request(message.method.clone(), url.clone()).headers(headers);
            let request = message.body.into_iter().fold(request, |request, body| request.body(body()));
            self.dispatch(request, credential, message.patience)
        };
        let place = (url.origin(), self.repository().clone());
        let known = challenges.get(&place);
        let first = self.authorization(url, known.as_ref(), credential, None).await?;
        let mut response = send(first.clone()).await?;
        let at_root = async || {
            Ok::<_, Error>(Challenge::find(
                &self.dispatch(client.get(self.upstream.root()), credential, SILENCE).await?,
            ))
        };
        // Some registries hide a repository from a request without a login, and challenge only at the API's root.
        if matches!(response.status().as_u16(), 403 | 404)
            && (credential.is_some() && known.is_none())
            && let Ok(Some(challenge)) = at_root().await
            && let Ok(login) = self.authorization(url, Some(&challenge), credential, None).await
            && let Some(second) = Some(send(login).await?).filter(|second| second.status() != StatusCode::UNAUTHORIZED)
        {
            challenges.insert(place, challenge);
            return Ok(second);
        }
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        let challenge = match (Challenge::find(&response), known) {
            // Harbor answers an expired token with a Basic challenge.
            (Some(bearer @ Challenge::Bearer(_)), _) | (_, Some(bearer @ Challenge::Bearer(_))) => Some(bearer),
            // gcr.io has been known to send its challenge only at the API's root.
            (None, None) if self.is_home(url) => at_root().await?,
            (basic, _) => basic,
        };
        let second = self.authorization(url, challenge.as_ref(), credential, first.as_ref()).await?;
        if second.is_some() && second != first {
            response = send(second).await?;
        }
        match challenge.filter(|_| response.status() != StatusCode::UNAUTHORIZED) {
            Some(challenge) => challenges.insert(place, challenge),
            None => drop(challenges.remove(&place)),
        }
        Ok(response)
    }

    /// Every outgoing request passes through here, for the guard, `Retry-After` pauses, tracing and metrics.
    pub(super) async fn dispatch(
        &self,
        request: RequestBuilder,
        credential: Option<&Credential>,
        patience: Duration,
    ) -> Answer {
        let (upstream, mut request) = (&self.upstream, request.build()?);
        let refuse = |cause| Error::unusable(format!("not following a redirect or token realm: {cause}"));
        upstream.guard.check(request.url()).map_err(refuse)?;
        let (lane, kind) = (Lane::of(&request, credential), RequestKind::of(&request));
        upstream.pauses.wait(&lane, self.repository()).await?;
        let exchange = async {
            // The span records only the host, because the path and query may hold a signature.
            let host = request.url().host_str().unwrap_or_default();
            trace::describe(|| {
                [("http.request.method", request.method().to_string()), ("server.address", host.into())]
            });
            trace::propagate(request.headers_mut());
            let answer = timeout(patience, upstream.client.execute(request)).await;
            let answer = answer.map_or_else(|_| Err(silent_for(patience)), |answer| answer.map_err(Error::from));
            upstream.note(kind, &answer);
            answer
        };
        let response = trace::child("upstream.request", exchange).await?;
        upstream.pauses.note(lane, self.repository(), &response);
        let is_barred = response.status() == StatusCode::FORBIDDEN && response.headers().contains_key(DENIED_HEADER);
        if is_barred { Err(Error::Barred) } else { Ok(response) }
    }
}
