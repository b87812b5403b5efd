//! A bucket that loses, damages, refuses or keeps things.

use std::{fs, time::Duration};

use rig::{
    Balancer, Fault, Fixtures, Image, Layer, Network, Origin, Proxy, S3, aws_variables, eventually, media_type, output,
};

use crate::{launch, path_of};

const MIB: usize = 1 << 20;

fn site(size: usize) -> (S3, Origin, Image) {
    let (network, origin, image) = (Network::enter(), Origin::start(), Image::new(&[Layer::seeded(1, size)]));
    origin.push("app", "v1", &image);
    (S3::start(&network), origin, image)
}

#[test]
fn a_part_that_is_gone_or_damaged_is_a_miss_and_is_put_back() {
    let (s3, origin, image) = site(30 * MIB);
    output(s3.replica(launch(&origin, &[])).start().command("warm").arg("origin.test/app:v1"));
    let parts =
        s3.list(&format!("{}-", &image.layers[0].digest[7..])).into_iter().filter(|part| part.key.contains("chunks/"));
    let parts: Vec<_> = parts.map(|part| (s3.open(&part.key).bytes().unwrap(), part.key)).collect();
    let mut flipped = parts[1].0.to_vec();
    flipped[5 * MIB] ^= 1;
    s3.delete(&parts[0].1);
    s3.put(&parts[1].1, flipped.into());
    // Whole, with checksums of its own, but not what the seal lists.
    s3.put(&parts[2].1, parts[0].0.clone());

    let replica = s3.replica(launch(&origin, &[])).start();
    assert!(replica.get(&path_of(&image.layers[0])).body == image.layers[0].bytes);
    let is_back = |(bytes, key): &(_, String)| !s3.list(key).is_empty() && s3.open(key).bytes().unwrap() == *bytes;
    eventually("all are put back", || parts.iter().all(is_back).then_some(()));
}

#[test]
fn a_ztoc_that_is_cut_short_on_disk_never_replaces_the_buckets() {
    let (s3, origin, image) = site(2 * MIB);
    let replica = s3.replica(launch(&origin, &[])).start();
    output(replica.command("warm").arg("origin.test/app:v1"));
    let ztoc = s3.list("generated/").into_iter().max_by_key(|object| object.size).unwrap();
    let (whole, name) = (s3.get(&ztoc.key).unwrap(), ztoc.key.rsplit('/').next().unwrap());
    fs::write(replica.cache_dir().join("records/origin.test/generated").join(name), &whole[..100]).unwrap();

    origin.push("app", "v2", &Image::new(&[image.layers[0].clone(), Layer::seeded(2, 100)]));
    output(replica.command("warm").arg("origin.test/app:v2"));
    assert!(s3.get(&ztoc.key).unwrap() == whole);
    assert!(replica.get(&format!("/v2/app/blobs/{}", rig::digest(&whole))).expect(200).body == whole);
}

#[test]
fn a_bucket_that_hangs_costs_no_pull_and_nothing_is_announced_until_it_is_back() {
    let (s3, origin, image) = site(20 * MIB);
    let wire = Balancer::start("127.0.0.1:0", &[&s3.address]);
    let replica = s3.replica_through(&wire.address, launch(&origin, &[])).start();
    wire.freeze(true);
    assert_eq!(replica.get("/v2/app/manifests/v1").expect(200).body, image.manifest.bytes);
    assert!(replica.get(&path_of(&image.layers[0])).body == image.layers[0].bytes);
    let referrers = format!("/v2/app/referrers/{}", image.manifest.digest);
    let filtered = format!("{referrers}?artifactType={}", media_type::SOCI_INDEX);
    eventually("it says that it cannot tell", || (replica.get(&filtered).status == 503).then_some(()));
    replica.get(&referrers).expect(200);
    replica.get(&format!("/v2/app/blobs/{}", rig::digest(b"perhaps a zTOC"))).expect(503);

    wire.freeze(false);
    eventually("warming works again", || {
        replica.command("warm").arg("origin.test/app:v1").output().unwrap().status.success().then_some(())
    });
    assert_eq!(s3.replica(launch(&origin, &[])).start().tier(&path_of(&image.layers[0]), 10 * MIB), "bucket");
}

#[test]
fn a_missing_bucket_or_permission_and_ignored_conditions_are_named() {
    let (s3, origin, image) = site(2 * MIB);
    let lax = Origin::start();
    let anything = Fault::Page("application/xml", "<ListBucketResult></ListBucketResult>".into());
    lax.inject(move |seen| Some(if seen.path.ends_with("_policy") { Fault::Status(404) } else { anything.clone() }));
    let with = |bucket, endpoint: &str| launch(&origin, &["--bucket", bucket]).variables(aws_variables(endpoint));
    let endpoint = format!("http://{}", s3.address);
    for (launch, cause) in [
        (with("s3://missing", &endpoint), "it does not exist"),
        (with(S3::BUCKET, &endpoint).variables([("AWS_ACCESS_KEY_ID", "stranger")]), "refused (InvalidAccessKeyId)"),
        (with(S3::BUCKET, &lax.url()), "ignores conditional writes"),
    ] {
        let replica = launch.start();
        // A bucket that may not be read could hold a policy that denies the layer.
        assert_eq!(replica.get(&path_of(&image.layers[0])).status, if cause.contains("refused") { 503 } else { 200 });
        eventually(cause, || {
            replica.daemon.log().lines().any(|line| line.contains("ERROR") && line.contains(cause)).then_some(())
        });
        assert_eq!(replica.logged("rig-secret"), 0);
    }
}

#[test]
fn without_its_bucket_a_replica_keeps_the_policy_that_it_knew_and_a_new_one_is_unready() {
    let (s3, origin, image) = site(100);
    let wire = Balancer::start("127.0.0.1:0", &[&s3.address]);
    let launch = || s3.replica_through(&wire.address, launch(&origin, &[])).start();
    let statuses = |replica: &Proxy| [replica.get("/v2/app/manifests/v1").status, replica.admin.get("/readyz").status];
    let mut old = launch();
    for (is_denied, status) in [(false, 200), (true, 403)] {
        wire.point_at(&[&s3.address]);
        if is_denied {
            old.restart(&[]);
            old.order("deny", &format!("origin.test/app@{}", image.manifest.digest));
        }
        eventually("it has a copy", || old.cache_dir().join("records/_local/policy").exists().then_some(()));
        wire.point_at(&[]);
        old.restart(&[]);
        eventually("it has given up on the bucket", || (statuses(&old) == [status, 200]).then_some(()));
    }
    let new = launch();
    assert_eq!(statuses(&new), [503, 503]);
    wire.point_at(&[&s3.address]);
    eventually("it has read the policy", || (statuses(&new) == [403, 200]).then_some(()));
}

#[test]
fn a_warmed_tag_is_in_the_bucket_even_if_its_first_write_was_lost() {
    let (s3, mut origin, _) = site(100);
    let names = Vec::from_iter((2..10).map(|seed| {
        origin.push("app", &format!("v{seed}"), &Image::new(&[Layer::seeded(seed, 100)]));
        format!("origin.test/app:v{seed}")
    }));
    let replica = s3.replica(launch(&origin, &[])).start();
    for _ in ["at once", "again"] {
        s3.list("_tags/").iter().for_each(|tag| s3.delete(&tag.key));
        output(replica.command("warm").args(&names));
        assert_eq!(s3.list("_tags/").len(), names.len());
    }
    origin.stop();
    s3.replica(launch(&origin, &[])).start().get("/v2/app/manifests/v9").expect(200);
}

#[test]
fn a_slow_read_is_raced_by_a_second() {
    let (origin, slow, mut is_first) = (Origin::start(), Origin::start(), true);
    slow.inject(move |seen| {
        (seen.path.ends_with("_policy") && std::mem::take(&mut is_first))
            .then_some(Fault::Delay(Duration::from_secs(600)))
    });
    let replica = launch(&origin, &["--bucket", S3::BUCKET]).variables(aws_variables(&slow.url())).start();
    assert!(slow.count("GET", "_policy") >= 2 && replica.logged("no answer in") == 0);
}

#[test]
fn a_write_that_meets_another_is_never_taken_for_done() {
    let (origin, busy) = (Origin::start(), Origin::start());
    origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 100)]));
    busy.inject(|seen| Some(Fault::Status(if seen.method == "PUT" { 409 } else { 404 })));
    let replica = launch(&origin, &["--bucket", S3::BUCKET]).variables(aws_variables(&busy.url())).start();
    let warm = || replica.admin.post("/api/v1/warm", &serde_json::json!({ "image": "origin.test/app:v1" }));
    let said = eventually("it ends", || Some(warm()).filter(|answer| answer.status != 202)).json().to_string();
    assert!(said.contains("s3:PutObject gave status 409"), "{said}");
}

#[test]
fn a_folder_that_gets_a_bucket_gives_it_what_it_had_announced() {
    let (s3, mut origin, image) = site(2 * MIB);
    let mut lone = launch(&origin, &[]).start();
    let index = lone.soci_indexes("app", &image.manifest.digest);
    origin.stop();
    lone.launch = s3.replica(lone.launch.clone());
    lone.restart(&[]);
    eventually("the announcement is copied", || s3.list("_indexes").pop());
    let other = s3.replica(launch(&origin, &[])).start();
    assert_eq!(other.soci_indexes("app", &image.manifest.digest), index);
    let ztoc =
        other.get(&format!("/v2/app/manifests/{}", index[0]["digest"].as_str().unwrap())).json()["layers"][0]["digest"]
            .clone();
    other.get(&format!("/v2/app/blobs/{}", ztoc.as_str().unwrap())).expect(200);
}

#[test]
fn what_is_pinned_or_read_is_renewed_and_the_rest_is_collected() {
    let (s3, origin, _) = site(100);
    let [pinned, read, unused] = [2, 3, 4].map(|seed| Image::new(&[Layer::seeded(seed, 2 * MIB)]));
    let mut replica = s3.replica(launch(&origin, &[])).start();
    for (tag, image) in [("pinned", &pinned), ("unused", &unused), ("read", &read)] {
        origin.push("app", tag, image);
        output(replica.command("warm").arg(format!("origin.test/app:{tag}")));
        replica.order("pin", "origin.test/app:pinned");
    }
    let part =
        |image: &Image| s3.list(&image.layers[0].digest[7..]).into_iter().find(|object| object.key.contains("chunks/"));
    let written = [&pinned, &read].map(|image| part(image).unwrap().modified);
    assert_eq!(
        s3.list("generated/").len(),
        8,
        "three zTOCs, their outlines, their one list of windows, and the config"
    );
    output(replica.command("warm").arg("origin.test/app:read"));
    replica.restart(&["--retention", "6s", "--bucket-renew-after", "2s"]);
    eventually("the unused image is collected", || {
        replica.range(&path_of(&read.layers[0]), "0-1").expect(206);
        // The zTOC is younger than the manifest and the part, so it may outlast them by a round.
        let has_lost_a_ztoc = s3.list("generated/").len() <= 6;
        (has_lost_a_ztoc && s3.list(&unused.manifest.digest[7..]).is_empty() && part(&unused).is_none()).then_some(())
    });
    assert_eq!((s3.list("generated/").len(), s3.list("_indexes/").len()), (6, 2));
    assert!(part(&pinned).unwrap().modified > written[0] && part(&read).unwrap().modified > written[1]);
}

#[test]
fn every_released_fixture_opens_and_its_index_is_still_the_one_we_build() {
    let (network, fixtures) = (Network::enter(), Fixtures::open());
    let (mut origin, s3) = (Origin::start(), S3::start(&network));
    let told =
        fixtures.write(&origin, &mut s3.replica(Fixtures::launch(&Fixtures::writer(crate::BINARY), &origin)).start());
    let keys = s3.list("").into_iter().map(|object| object.key).filter(|key| !key.contains("leases/"));
    Fixtures::save("bucket", &told, keys.map(|key| ((&key).into(), s3.get(&key).unwrap().into())));
    drop(s3);
    origin.stop();
    for bucket in fixtures.releases().iter().map(|release| release.join("bucket")) {
        let s3 = S3::start(&network);
        for file in rig::files(&bucket) {
            s3.put(file.strip_prefix(&bucket).unwrap().to_str().unwrap(), fs::read(&file).unwrap().into());
        }
        fixtures.assert_opens(&s3.replica(Fixtures::launch(crate::BINARY, &origin)).start(), &bucket);
    }
}

#[test]
fn objects_of_a_later_version_are_left_as_they_are() {
    let (s3, origin, image) = site(2 * MIB);
    let mut first = s3.replica(launch(&origin, &[])).start();
    output(first.command("warm").arg("origin.test/app:v1"));
    first.stop();
    let later = b"SOCP\x02 laid out in a way that only a later version knows";
    let records = Vec::from_iter(s3.list("records/").into_iter().filter(|record| !record.key.contains("generated")));
    records.iter().for_each(|record| s3.put(&record.key, later[..].into()));
    let mut replica = s3.replica(launch(&origin, &[])).start();
    assert_eq!(replica.get("/v2/app/manifests/v1").expect(200).body, image.manifest.bytes);
    assert!(replica.get(&path_of(&image.layers[0])).body == image.layers[0].bytes);
    assert!(!replica.command("warm").arg("origin.test/app:v1").output().unwrap().status.success());
    replica.stop();
    assert!(records.len() > 5 && records.iter().all(|record| s3.get(&record.key).unwrap() == later[..]));
}
