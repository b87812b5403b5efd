use crate::{Client, Daemon, installed};

/// A stand-in for AWS's APIs.
pub struct Moto {
    pub url: String,
    pub client: Client,
    daemon: Daemon,
}

impl Moto {
    pub fn start() -> Self {
        let mut command = Daemon::command(installed("python/bin/moto_server"));
        let mut daemon = Daemon::start("moto", command.args(["--host", "127.0.0.1", "--port", "0"]));
        let address = daemon.until("it listens", |daemon| {
            Some(daemon.log().split_once("Running on http://")?.1.split_once('\n')?.0.to_owned())
        });
        Self { url: format!("http://{address}"), client: Client::new(&address), daemon }
    }

    pub fn sqs(&self, action: &str, request: &serde_json::Value) -> serde_json::Value {
        // moto tells the service from the signature's scope, and checks nothing else.
        let scope =
            "AWS4-HMAC-SHA256 Credential=rig-user/20260101/us-east-1/sqs/aws4_request, SignedHeaders=host, Signature=0";
        let client = self.client.with("authorization", scope).with("content-type", "application/x-amz-json-1.0");
        client.with("x-amz-target", &format!("AmazonSQS.{action}")).post("/", request).expect(200).json()
    }

    /// How many API calls it has answered.
    pub fn calls(&self) -> usize {
        self.daemon.log().matches("POST / HTTP").count()
    }
}

/// What keeps an AWS client at `endpoint`, and away from any real account.
pub fn aws_variables(endpoint: &str) -> Vec<(String, String)> {
    let variables = [
        ("ACCESS_KEY_ID", "rig-user"),
        ("SECRET_ACCESS_KEY", "rig-secret"),
        ("REGION", "us-east-1"),
        ("ENDPOINT_URL", endpoint),
    ];
    variables.map(|(name, value)| (format!("AWS_{name}"), value.into())).into()
}
