//! Push events from moto's SQS, for Debian's registry under an ECR name.

use rig::{Balancer, Image, Launch, Layer, Moto, Network, Registry, aws_variables, eventually, media_type};
use serde_json::json;

use crate::BINARY;

fn event(repository: &str, tag: &str, image: &Image) -> String {
    let detail = json!({ "result": "SUCCESS", "action-type": "PUSH", "repository-name": repository, "image-tag": tag, "image-digest": image.manifest.digest });
    json!({ "source": "aws.ecr", "detail-type": "ECR Image Action", "account": "123456789012", "region": "us-east-1", "detail": detail }).to_string()
}

#[test]
fn pushes_are_warmed_and_published_whatever_their_events_order() {
    let network = Network::enter();
    let (moto, registry) = (Moto::start(), Registry::start(&network));
    let wire = Balancer::start("127.0.0.1:0", &[]);
    let queue = moto.sqs("CreateQueue", &json!({ "QueueName": "pushes" }))["QueueUrl"].clone();
    let [old, new, other] = [1, 2, 3].map(|seed| Image::new(&[Layer::seeded(seed, 11 << 20)]));
    for (repository, tag, image) in
        [("ml/app", "v1", &old), ("ml/app", "v1", &new), ("ml/app", "dev", &other), ("web", "v1", &other)]
    {
        registry.push(repository, tag, image);
    }
    let events = [
        "not JSON \u{1b}[31m".into(),
        event("../../x", "v1", &new),
        event("ml/app", "v1", &new),
        event("ml/app", "v1", &old),
        event("ml/app", "v1", &new),
        event("ml/app", "dev", &other),
        event("web", "v1", &other),
        event("ml/app", "v9", &other),
        event("ml/app", "v1-soci", &new),
        event("ml/app", "v1-zstd", &new),
        event("ml/app", "", &new),
    ];
    events.iter().for_each(|body| drop(moto.sqs("SendMessage", &json!({ "QueueUrl": queue, "MessageBody": body }))));
    let config = format!(
        "queue = {queue}\n[[on_push]]\nrepositories = ['*/ml/**']\ntags = ['v*']\npublish = 'v2'\nrepack = true\n\
         [[upstream]]\nname = '*.dkr.ecr.us-east-1.amazonaws.com'\naws = false\nurl = 'http://{}'",
        wire.address
    );
    let proxy = Launch::new(BINARY, &[]).config(&config).variables(aws_variables(&moto.url)).start();
    eventually("the registry is missed", || (proxy.logged("its event will come back") >= 3).then_some(()));
    wire.point_at(&[registry.url.trim_start_matches("http://")]);

    eventually("the queue is empty", || {
        let counts =
            moto.sqs("GetQueueAttributes", &json!({ "QueueUrl": queue, "AttributeNames": ["All"] }))["Attributes"]
                .clone();
        (counts["ApproximateNumberOfMessages"] == "0" && counts["ApproximateNumberOfMessagesNotVisible"] == "0")
            .then_some(())
    });
    assert_eq!(
        ["set aside", "indexed a layer", &new.layers[0].digest, "\u{1b}"].map(|text| proxy.logged(text)),
        [2, 1, 1, 0]
    );
    let published =
        registry.client.with("accept", media_type::INDEX).get("/v2/ml/app/manifests/v1-soci").expect(200).json();
    assert_eq!(published["annotations"]["soci-proxy.source-digest"], *new.manifest.digest);
    let mut tags = registry.client.get("/v2/ml/app/tags/list").json()["tags"].as_array().unwrap().clone();
    tags.sort_by_key(ToString::to_string);
    assert_eq!(tags, ["dev", "v1", "v1-soci", "v1-zstd"]);
    let copy = registry.client.with("accept", media_type::MANIFEST).get("/v2/ml/app/manifests/v1-zstd").json();
    assert_eq!(copy["annotations"]["soci-proxy.repacked-from"], *new.manifest.digest);
    drop(wire);
    let blob = format!(
        "/v2/123456789012.dkr.ecr.us-east-1.amazonaws.com/ml/app/blobs/{}",
        copy["layers"][0]["digest"].as_str().unwrap()
    );
    assert_eq!(copy["layers"][0]["size"], proxy.get(&blob).expect(200).body.len(), "the copy has been warmed");
}
