//! Tests the front for pulls.

use super::*;
use crate::testing::{Bench, MIB, until};

#[test]
fn stopping_lazy_starts_hides_an_index_without_withdrawing_it() {
    Bench::with("", async |bench| {
        bench.push("v1", &[1]);
        let image = bench.pull("v1").await.digest;
        let announced = bench.indexes_of(image, Client::Stock).await;
        for (is_stopped, listed) in [(true, &[][..]), (false, &announced[..1])] {
            bench.policy.change(|own| own.lazy_stopped = is_stopped).await.unwrap();
            assert_eq!(bench.indexes_of(image, Client::Stock).await, listed);
        }
    });
}

#[test]
fn only_a_large_blob_is_redirected_and_its_url_is_reused_unless_a_fresh_one_is_wanted() {
    Bench::with("redirect = 'always'\nredirect_ttl = '1h'", async |bench| {
        bench.origin.behave(|origin| origin.redirect = true);
        let find = async |size| {
            let bytes = rig::noise(1, size);
            bench.origin.push_blob("app", &bytes);
            bench.pulls.blob(&bench.remote, Digest::of(&bytes), Wanted::Size).await.unwrap()
        };
        let (small, large) = (find(MIB - 1).await, find(MIB).await);
        assert_eq!([&small, &large].map(|blob| bench.redirects.are_wanted(bench.remote.id(), blob)), [false, true]);
        let url = async |afresh| {
            bench.redirects.signed_url(&bench.remote, &large, afresh).await.map(|url| url.as_str().to_owned())
        };
        until(async || url(false).await.is_some()).await;
        let first = url(false).await;
        bench.origin.behave(|origin| origin.generation += 1);
        assert_eq!(url(false).await, first);
        until(async || url(true).await.is_some_and(|fresh| Some(fresh) != first)).await;
    });
}

#[test]
fn an_upstreams_url_that_is_about_to_expire_is_not_handed_out() {
    let (storage, bytes) = (rig::Origin::start(), rig::noise(1, MIB));
    Bench::with("redirect = 'always'", async |bench| {
        let path = storage.push_blob("app", &bytes);
        for (life, is_handed_out) in [(3, false), (600, true)] {
            // The fake registry appends a path and a signature, which the fragment takes.
            let expiry = crate::base::clock::Timestamp::now().0 / 1000 + life;
            let url = format!("{}{path}?Expires={expiry}#", storage.url());
            bench.origin.behave(|origin| (origin.redirect, origin.storage_url) = (true, Some(url)));
            let name = format!("app{life}");
            bench.origin.push_blob(&name, &bytes);
            let remote = Remote::new(bench.upstreams.first().unwrap(), name.parse().unwrap());
            let blob = bench.pulls.blob(&remote, Digest::of(&bytes), Wanted::Size).await.unwrap();
            assert_eq!(bench.redirects.signed_url(&remote, &blob, false).await.is_some(), is_handed_out);
        }
    });
}
