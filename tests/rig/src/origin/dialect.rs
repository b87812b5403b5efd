//! The ways in which registries differ, and a profile for each that is in common use.

use std::time::Duration;

#[derive(Clone, Default)]
pub struct Behaviour {
    /// Asks for a Bearer token. Otherwise a login is asked for as Basic.
    pub bearer: bool,
    /// The `user:password` pairs that may read repositories outside `public/`. `None` makes all public.
    pub logins: Option<Vec<String>>,
    /// Sends blob requests to a signed URL on another port.
    pub redirect: bool,
    /// Where those URLs lead instead, once [`Origin::serve_storage_securely`](super::Origin::serve_storage_securely) has set it.
    pub storage_url: Option<String>,
    pub ignore_range: bool,
    pub referrers_api: bool,
    pub quirks: Vec<Quirk>,
    /// Raising it makes earlier tokens and signed URLs invalid.
    pub generation: u32,
    /// In seconds. It stands still, and tokens and signed URLs expire by it.
    pub clock: u64,
    /// In seconds; for ever by default.
    pub token_life: Option<u64>,
    pub url_life: Option<u64>,
    /// Before each answer.
    pub latency: Duration,
    /// For each answer, in bytes a second.
    pub rate: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Quirk {
    /// A path or a URL, in place of `/token`.
    Realm(&'static str),
    NoService,
    NoScope,
    /// The challenge names the scope `aws`, and only that gives a token.
    ScopeIsAws,
    NegotiateFirst,
    ChallengesOnlyAtRoot,
    BasicAfterAnyAuthorization,
    HtmlRefusals,
    /// A wrong password gets a 403 with no challenge.
    BareForbidden,
    /// A repository that the caller may not read is "not found".
    HidesRepositories,
    AccessTokenOnly,
    NoExpiresIn,
    NoDigestOnGet,
    /// A HEAD of a blob gets this status.
    BlobHead(u16),
    RangesFail,
    NoBlobLength,
    RelativeRedirects,
    /// Manifests too are at another host, which has a challenge of its own.
    RedirectsToAnotherRegistry,
    StaleUrlIs400,
    FilterEmptiesReferrers,
    /// Without the referrers API, its path gets this status.
    NoReferrers(u16),
    DigestsAmongTags,
    /// A 206 ends its `Content-Range` with `/*`.
    UnknownTotal,
    NoContentRange,
    /// A range comes with its `Content-Range`, but with status 200.
    RangesAs200,
    BlobsAreHtml,
    /// The challenge is `Basic realm=/`.
    UnquotedRealm,
    MissingTagIs403,
    /// The tag `sha256-<hex>` names the manifest with that digest.
    DigestTags,
    /// A HEAD of a manifest gets this status.
    ManifestHead(u16),
    /// The realm redirects to the token service.
    TokenMoved,
    /// The token service takes a password only by POST.
    TokenByPost,
    /// The token's key is capitalised, its lifetime is negative, and text follows the JSON.
    SloppyToken,
    /// The login `user:password` may list tags, and nothing else.
    ListsOnly(&'static str),
}

impl Behaviour {
    pub(super) fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }

    /// Behaviours that break a specification, and that containerd or skopeo tolerates.
    pub fn oddities(login: &str) -> Vec<(&'static str, Self)> {
        use Quirk::*;
        let basic =
            |quirks: &[Quirk]| Self { logins: Some(vec![login.into()]), quirks: quirks.into(), ..Self::default() };
        let bearer = |quirks: &[Quirk]| Self { bearer: true, ..basic(quirks) };
        vec![
            ("a range of unknown total", basic(&[UnknownTotal])),
            ("a range of unknown total, and no HEAD", basic(&[UnknownTotal, BlobHead(405)])),
            ("a 206 without its range", basic(&[NoContentRange])),
            ("a range with status 200", basic(&[RangesAs200])),
            ("blobs as HTML", basic(&[BlobsAreHtml])),
            ("whole blobs as HTML", Self { ignore_range: true, ..basic(&[BlobsAreHtml, NoBlobLength]) }),
            ("an unquoted realm", basic(&[UnquotedRealm])),
            ("403 for a missing tag", bearer(&[MissingTagIs403])),
            ("digests as tags", basic(&[DigestTags])),
            ("403 for a HEAD", basic(&[ManifestHead(403)])),
            ("404 for a HEAD", basic(&[ManifestHead(404)])),
            ("501 for a HEAD", basic(&[ManifestHead(501)])),
            ("a token service that has moved", bearer(&[TokenMoved])),
            ("tokens by POST alone", bearer(&[TokenByPost])),
            ("a sloppy token", bearer(&[SloppyToken])),
            ("404 until the login", basic(&[HidesRepositories, ChallengesOnlyAtRoot])),
        ]
    }

    /// By the registry's name. Those that can ask for a login accept `login`.
    pub fn dialects(login: &str) -> Vec<(&'static str, Self)> {
        use Quirk::*;
        let private = Self { logins: Some(vec![login.into()]), referrers_api: true, ..Self::default() };
        let bearer = |token_life, quirks: &[Quirk]| Self {
            bearer: true,
            token_life: Some(token_life),
            quirks: quirks.into(),
            ..private.clone()
        };
        let signed = |url_life, base| Self { redirect: true, url_life: Some(url_life), ..base };
        let by_tag = |base| Self { referrers_api: false, ..base };
        let ecr = [BareForbidden, NoDigestOnGet, StaleUrlIs400, FilterEmptiesReferrers];
        vec![
            ("ECR", signed(3600, Self { quirks: ecr.into(), ..private.clone() })),
            ("ECR Public", signed(3600, bearer(43_200, &[ScopeIsAws, BlobHead(401), NoDigestOnGet]))),
            ("Docker Hub", by_tag(signed(3000, bearer(300, &[])))),
            ("GHCR", by_tag(signed(300, bearer(300, &[NoExpiresIn, BlobHead(403)])))),
            ("Quay", signed(600, bearer(3600, &[Realm("/v2/auth"), NoExpiresIn]))),
            ("Quay without redirects", Self { ignore_range: true, ..bearer(3600, &[Realm("/v2/auth"), NoExpiresIn]) }),
            ("nvcr.io", by_tag(bearer(600, &[Realm("/proxy_auth"), NoService, HtmlRefusals, NoReferrers(406)]))),
            ("Artifact Registry", signed(3600, bearer(3600, &[RelativeRedirects]))),
            ("gcr.io", by_tag(bearer(3600, &[ChallengesOnlyAtRoot, NoReferrers(400)]))),
            ("registry.k8s.io", Self { logins: None, quirks: vec![RedirectsToAnotherRegistry], ..private.clone() }),
            ("ACR", signed(1200, bearer(4500, &[Realm("/oauth2/token"), AccessTokenOnly, NoExpiresIn]))),
            ("Harbor", bearer(1800, &[Realm("/service/token"), BasicAfterAnyAuthorization])),
            ("Harbor as a cache", Self { ignore_range: true, ..bearer(1800, &[BlobHead(404), NoBlobLength]) }),
            ("Artifactory", bearer(3600, &[RangesFail, DigestsAmongTags, NegotiateFirst])),
            ("GitLab", by_tag(bearer(300, &[NoScope, NoReferrers(200)]))),
            ("distribution", by_tag(private.clone())),
            ("distribution as a cache", by_tag(Self { ignore_range: true, ..private.clone() })),
        ]
    }
}
