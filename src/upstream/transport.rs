//! Sends one request to a registry, answering its challenges and following its redirects. Redirects are followed here
//! and not by reqwest, so that each host gets only the authorization that it asked for, and only the registry gets
//! credentials.

use reqwest::{
    Body, Method, RequestBuilder, Response, StatusCode,
    header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue, LOCATION, SERVER},
};
use url::Url;

use super::{Credential, Error, Remote, challenge::Challenge, document::header, pauses::Lane, remote::Asker};
use crate::telemetry::trace;

const MAX_REDIRECTS: usize = 10;

type Answer = Result<Response, Error>;

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub method: &'a Method,
    pub headers: &'a HeaderMap,
    /// Makes a new body for each attempt.
    pub body: Option<&'a (dyn Fn() -> Body + Sync)>,
}

impl Remote {
    /// Returns the final response after all challenges and redirects, whatever its status.
    pub(super) async fn send(&self, method: &Method, url: Url, headers: &HeaderMap) -> Answer {
        self.send_with(Message { method, headers, body: None }, url).await
    }

    pub(super) async fn send_with(&self, message: Message<'_>, url: Url) -> Answer {
        let ask = |credential| self.follow(message, url.clone(), credential);
        let login = &self.upstream.login;
        let credential = match &self.asker {
            Asker::Only(credential) => return ask(credential.clone()).await,
            // A signed URL needs no login, and must keep working when the proxy cannot get credentials.
            _ if !self.is_home(&url) => return ask(None).await,
            Asker::Proxy => login.current().await?,
            Asker::ClientThenProxy(client) => match ask(Some(client.clone())).await {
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
        let root = self.dispatch(self.upstream.client.get(self.upstream.api.clone()), None).await?;
        Ok(header(root.headers(), SERVER).is_some_and(|server| server.starts_with("soci-proxy/")))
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
            headers.extend(authorization.map(|value| (AUTHORIZATION, value)));
            let request = client.request(message.method.clone(), url.clone()).headers(headers);
            self.dispatch(message.body.into_iter().fold(request, |request, body| request.body(body())), credential)
        };
        let place = (url.origin(), self.repository().clone());
        let known = challenges.get(&place);
        let first = self.authorization(url, known.as_ref(), credential, None).await?;
        let mut response = send(first.clone()).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        let challenge = match (Challenge::find(&response), known) {
            // Harbor answers an expired token with a Basic challenge.
            (Some(bearer @ Challenge::Bearer(_)), _) | (_, Some(bearer @ Challenge::Bearer(_))) => Some(bearer),
            // gcr.io has been known to send its challenge only at the API's root.
            (None, None) if self.is_home(url) => {
                Challenge::find(&self.dispatch(client.get(self.upstream.api.clone()), credential).await?)
            }
            (basic, _) => basic,
        };
        let second = self.authorization(url, challenge.as_ref(), credential, first.as_ref()).await?;
        if second.is_some() && second != first {
            response = send(second).await?;
        }
        match challenge.filter(|_| response.status() != StatusCode::UNAUTHORIZED) {
            Some(challenge) => challenges.insert(place, challenge),
            None => challenges.invalidate(&place),
        }
        Ok(response)
    }

    /// Every outgoing request passes through here, for the guard, `Retry-After` pauses, tracing and metrics.
    pub(super) async fn dispatch(&self, request: RequestBuilder, credential: Option<&Credential>) -> Answer {
        let (upstream, mut request) = (&self.upstream, request.build()?);
        let refuse = |cause| Error::unusable(format!("not following a redirect or token realm: {cause}"));
        upstream.guard.check(request.url()).map_err(refuse)?;
        let lane = Lane::of(&request, credential);
        upstream.pauses.wait(&lane).await?;
        let client = self.uploader.as_ref().filter(|_| request.method() == Method::PUT).unwrap_or(&upstream.client);
        let exchange = async {
            // The span records only the host, because the path and query may hold a signature.
            let host = request.url().host_str().unwrap_or_default();
            trace::describe(|| {
                [("http.request.method", request.method().to_string()), ("server.address", host.into())]
            });
            request
                .headers_mut()
                .extend(trace::parent_header().map(|parent| (HeaderName::from_static("traceparent"), parent)));
            let answer = client.execute(request).await.map_err(Error::from);
            upstream.note(&answer);
            answer
        };
        let response = trace::child("upstream.request", exchange).await?;
        upstream.pauses.note(lane, &response);
        Ok(response)
    }
}
