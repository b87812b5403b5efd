//! Works out which object a URL asks for, and from which upstream.

use std::{borrow::Cow, sync::Arc};

use axum::http::{Uri, Version, header::HOST, request::Parts};

use crate::{
    api::refusal::Refusal,
    base::net,
    oci::{InvalidPath, Object, RegistryName, parse_path},
    upstream::{Remote, Upstream, Upstreams},
};

pub struct Route {
    pub remote: Remote,
    pub object: Object,
    pub by_namespace: bool,
    request: Arc<Parts>,
}

impl Route {
    /// Parses a request's URL. Returns `None` for the API's root.
    pub fn parse(request: &Arc<Parts>, upstreams: &Upstreams) -> Result<Option<Self>, Refusal> {
        let uri = &request.uri;
        let parsed = parse_path(uri.path()).map_err(|invalid| match invalid {
            InvalidPath::NoRoute => Refusal::no_such_route(),
            InvalidPath::Digest(cause) => Refusal::invalid_digest(cause),
            InvalidPath::Tag(cause) => Refusal::invalid_tag(cause),
        });
        let Some((name, object)) = parsed? else { return Ok(None) };
        let (upstream, repository, by_namespace) =
            choose(upstreams, name, parameter(uri, "ns").as_deref(), host(request))?;
        let remote = Remote::new(upstream, repository.parse().map_err(Refusal::invalid_name)?);
        Ok(Some(Self { remote, object, by_namespace, request: request.clone() }))
    }

    /// The repository as the client wrote it, with any upstream prefix.
    pub fn name(&self) -> &str {
        parse_path(self.request.uri.path()).ok().flatten().map_or("", |(name, _)| name)
    }

    pub fn parameter(&self, key: &str) -> Option<Cow<'_, str>> {
        parameter(&self.request.uri, key)
    }

    pub fn number(&self, key: &str) -> Result<Option<u64>, Refusal> {
        self.parameter(key).map(|value| value.parse().map_err(|_| Refusal::invalid_parameter(key))).transpose()
    }

    /// A `Link` to this same URL, with one parameter set.
    pub fn next_page(&self, key: &str, value: &str) -> String {
        format!("<{}?{}>; rel=\"next\"", self.request.uri.path(), self.query_with(key, value))
    }

    /// This URL's query, with one parameter set.
    pub fn query_with(&self, key: &str, value: &str) -> String {
        let kept = form_urlencoded::parse(self.request.uri.query().unwrap_or_default().as_bytes());
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(kept.filter(|(other, _)| other != key)).append_pair(key, value).finish()
    }
}

pub fn parameter<'a>(uri: &'a Uri, key: &str) -> Option<Cow<'a, str>> {
    let mut pairs = form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.find(|(name, value)| name == key && !value.is_empty()).map(|(_, value)| value)
}

/// Classifies a path for metrics and spans. It also works for a request that is refused.
pub fn kind(path: &str) -> &'static str {
    let kind = path.rsplit('/').nth(1).unwrap_or_default();
    ["blobs", "manifests", "referrers", "tags"].into_iter().find(|known| *known == kind).unwrap_or("other")
}

pub fn host(request: &Parts) -> Option<&str> {
    request.uri.authority().map(|authority| authority.as_str()).or_else(|| request.headers.get(HOST)?.to_str().ok())
}

/// Refuses a forward-proxy request, which has an absolute URL, unless its host is an upstream. The path is irrelevant.
pub fn check_target(request: &Parts, upstreams: &Upstreams) -> Result<(), Refusal> {
    match request.uri.authority().filter(|_| request.version < Version::HTTP_2) {
        Some(target) if at_host(upstreams, target.as_str()).is_none() => Err(Refusal::not_forwarded(target.host())),
        _ => Ok(()),
    }
}

/// Refuses a request whose `Host` a web page could have chosen, by pointing its own DNS name at this host.
pub fn check_host(request: &Parts, names: &[RegistryName], upstreams: &Upstreams) -> Result<(), Refusal> {
    let is_ours = |host: &str| {
        let forms = [host, host.rsplit_once(':').map_or(host, |(name, _)| name)];
        let is_known = |name: RegistryName| names.contains(&name) || upstreams.named(&name).is_some();
        net::needs_no_dns(host) || forms.into_iter().filter_map(|form| form.parse().ok()).any(is_known)
    };
    if host(request).is_none_or(is_ours) { Ok(()) } else { Err(Refusal::foreign_host()) }
}

fn at_host(upstreams: &Upstreams, host: &str) -> Option<Arc<Upstream>> {
    upstreams.named(&host.strip_suffix(":80").unwrap_or(host).parse().ok()?)
}

/// Returns the upstream, the repository's name there, and whether `ns` or the request's host chose the upstream.
fn choose<'a>(
    upstreams: &Upstreams,
    name: &'a str,
    namespace: Option<&str>,
    host: Option<&str>,
) -> Result<(Arc<Upstream>, &'a str, bool), Refusal> {
    let named = |name: &str| upstreams.named(&name.parse::<RegistryName>().ok()?);
    let split = name.split_once('/');
    let prefixed = split.and_then(|(prefix, rest)| Some((named(prefix)?, rest)));
    let by_namespace = namespace.map(|namespace| named(namespace).ok_or(namespace));
    let by_host = host.filter(|_| namespace.is_none()).and_then(|host| at_host(upstreams, host)).map(Ok);
    match (by_namespace.or(by_host), prefixed) {
        (Some(Ok(upstream)), Some((same, rest))) if Arc::ptr_eq(&upstream, &same) => Ok((upstream, rest, true)),
        (Some(Ok(upstream)), _) => Ok((upstream, name, true)),
        // The path's prefix decides. Any `ns` here names this proxy itself, reached through a mirror entry.
        (_, Some((upstream, rest))) => Ok((upstream, rest, false)),
        (Some(Err(unknown)), None) => Err(Refusal::unknown_upstream(unknown)),
        // As in an image's name, a first component with a dot or a port is a host. Sending it on to the
        // first upstream could fetch a stranger's image.
        (None, None) => match split {
            Some((host, _)) if host.contains(['.', ':']) && host.parse::<RegistryName>().is_ok() => {
                Err(Refusal::unknown_upstream(host))
            }
            _ => {
                let on_another_port = host.and_then(|host| named(host.rsplit_once(':')?.0));
                let upstream = on_another_port.or_else(|| upstreams.first());
                Ok((
                    upstream.ok_or_else(|| Refusal::unknown_upstream(split.map_or(name, |(first, _)| first)))?,
                    name,
                    false,
                ))
            }
        },
    }
}
