//! Parses the `WWW-Authenticate` challenges that registries send. Many break the grammar, as `Basic realm=/` does.
//! containerd accepts those and the parsers in libraries do not, so this one takes any unquoted value.

use std::{collections::HashMap, mem};

use reqwest::{Response, header::WWW_AUTHENTICATE};
use url::Url;

#[derive(Clone)]
pub enum Challenge {
    Basic,
    Bearer(Box<Realm>),
}

#[derive(Clone)]
pub struct Realm {
    pub url: Url,
    service: Option<String>,
    scope: Option<String>,
}

impl Challenge {
    /// Picks the Bearer challenge if there is one, and otherwise Basic. Other schemes may be listed before either.
    pub fn find(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter();
        let offered: Vec<_> = headers.flat_map(|value| parse(&String::from_utf8_lossy(value.as_bytes()))).collect();
        let scheme = |name| offered.iter().find(|(own, _)| own == name).map(|(_, parameters)| parameters);
        let bearer = scheme("bearer").and_then(|parameters| {
            let [realm, service, scope] = ["realm", "service", "scope"].map(|name| parameters.get(name).cloned());
            Some(Self::Bearer(Box::new(Realm { url: response.url().join(&realm?).ok()?, service, scope })))
        });
        bearer.or(scheme("basic").map(|_| Self::Basic))
    }
}

/// Returns each scheme with its parameters. Their names are in lower case.
fn parse(header: &str) -> Vec<(String, HashMap<String, String>)> {
    let mut challenges: Vec<(_, HashMap<_, _>)> = Vec::new();
    for word in words(header) {
        match (word.split_once('='), challenges.last_mut()) {
            (None, _) => challenges.push((word.to_ascii_lowercase(), HashMap::new())),
            (Some((name, value)), Some((_, parameters))) => {
                drop(parameters.insert(name.to_ascii_lowercase(), value.into()))
            }
            (Some(_), None) => {}
        }
    }
    challenges
}

/// Splits at the commas and spaces outside quotes, except at spaces beside a `=`, and removes the quoting.
fn words(header: &str) -> Vec<String> {
    let (mut words, mut word, mut is_quoted, mut rest) = (Vec::new(), String::new(), false, header.chars());
    while let Some(next) = rest.next() {
        match next {
            '"' => is_quoted = !is_quoted,
            '\\' if is_quoted => word.extend(rest.next()),
            _ if is_quoted => word.push(next),
            ' ' | '\t' if word.ends_with('=') || rest.as_str().starts_with('=') => {}
            ' ' | '\t' | ',' => words.push(mem::take(&mut word)),
            _ => word.push(next),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).collect()
}

impl Realm {
    /// Returns the parameters of a token request. The scope that we need is always added, because some challenges name
    /// none.
    pub fn parameters(&self, repository: &str, pushes: bool) -> Vec<(&'static str, String)> {
        let ours = format!("repository:{repository}:pull{}", if pushes { ",push" } else { "" });
        let theirs = self.scope.iter().flat_map(|scopes| scopes.split_whitespace()).filter(|&scope| scope != ours);
        let scopes = theirs.chain([&*ours]).map(|scope| ("scope", scope.to_owned()));
        self.service.iter().map(|service| ("service", service.clone())).chain(scopes).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_are_read_however_they_are_written() {
        for (header, scheme, realm) in [
            ("Basic realm=/", "basic", Some("/")),
            ("BASIC", "basic", None),
            ("Basic realm=Sonatype Nexus", "basic", Some("Sonatype")),
            (r#"Basic realm="Zugang für \"alle\", bitte""#, "basic", Some(r#"Zugang für "alle", bitte"#)),
            ("Bearer realm=https://a.test/token?b=c,service=a.test,", "bearer", Some("https://a.test/token?b=c")),
            (r#"Negotiate YQ==, Bearer service="" , Realm = "/t" error="x""#, "bearer", Some("/t")),
            (r#"Bearer realm="/t",scope="unclosed"#, "bearer", Some("/t")),
        ] {
            let found = parse(header).into_iter().find(|(own, _)| own == scheme);
            assert_eq!(found.expect(header).1.get("realm").map(String::as_str), realm, "{header}");
        }
    }
}
