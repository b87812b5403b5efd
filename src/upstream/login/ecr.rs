//! Gets ECR passwords through the AWS SDK and its default credential chain.

use std::{
    error::Error as StdError,
    sync::Arc,
    time::{Duration, SystemTime},
};

use aws_config::{Region, SdkConfig, sts::AssumeRoleProvider, timeout::TimeoutConfig};
use aws_sdk_ecr::{
    config::SharedCredentialsProvider,
    error::{ProvideErrorMetadata, SdkError},
    primitives::DateTime,
};
use tokio::sync::OnceCell;
use tracing::warn;

use super::renewing::{Issue, Renewing};
use crate::{
    base::aws,
    config::{EcrHost, UpstreamConfig},
    oci::RegistryName,
    upstream::{Credential, Error},
};

/// The time limit for each of the SDK's three attempts.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(6);
const LONGEST_LIFE: Duration = Duration::from_secs(12 * 3600);

struct EcrApi {
    name: RegistryName,
    host: EcrHost,
    config: Arc<UpstreamConfig>,
    /// Loaded on first use: a proxy whose clients bring their own passwords needs no AWS identity.
    sdk: OnceCell<SdkConfig>,
}

pub fn passwords(name: &RegistryName, host: EcrHost, config: Arc<UpstreamConfig>) -> Arc<Renewing> {
    let api = Arc::new(EcrApi { name: name.clone(), host, config, sdk: OnceCell::new() });
    Renewing::new(move || api.clone().password())
}

impl EcrApi {
    async fn password(self: Arc<Self>) -> Issue {
        let sdk = self.sdk.get_or_init(|| self.load()).await;
        let issued = if self.host == EcrHost::Public {
            let call = aws_sdk_ecrpublic::Client::new(sdk).get_authorization_token().send();
            let data = call.await.map_err(|error| self.explain(&error))?.authorization_data;
            data.map(|data| (data.authorization_token, data.expires_at))
        } else {
            let call = aws_sdk_ecr::Client::new(sdk).get_authorization_token().send();
            let data = call.await.map_err(|error| self.explain(&error))?.authorization_data;
            data.into_iter().flatten().next().map(|data| (data.authorization_token, data.expires_at))
        };
        let (token, expires_at) = issued.unwrap_or_default();
        let credential = token.and_then(|token| Credential::from_base64(&token));
        let left = |at: DateTime| SystemTime::try_from(at).ok()?.duration_since(SystemTime::now()).ok();
        let life = expires_at.and_then(left).unwrap_or_default().min(LONGEST_LIFE);
        Ok((Some(credential.ok_or_else(|| Error::unusable("ECR gave no password"))?), life))
    }

    async fn load(&self) -> SdkConfig {
        let mut loader =
            aws::config().timeout_config(TimeoutConfig::builder().operation_attempt_timeout(ATTEMPT_TIMEOUT).build());
        loader = match &self.host {
            EcrHost::Public => loader.region(Region::from_static("us-east-1")),
            EcrHost::Private { region, fips, dual_stack } => {
                loader = if *fips { loader.use_fips(true) } else { loader };
                loader = if *dual_stack { loader.use_dual_stack(true) } else { loader };
                loader.region(Region::new(region.clone()))
            }
        };
        let sdk = loader.load().await;
        let Some(role) = &self.config.role_arn else { return sdk };
        let role = AssumeRoleProvider::builder(role).session_name("soci-proxy").configure(&sdk);
        let role = self.config.external_id.iter().fold(role, |role, id| role.external_id(id));
        sdk.into_builder().credentials_provider(SharedCredentialsProvider::new(role.build().await)).build()
    }

    /// Logs an SDK error and returns a general one. The detail names roles and accounts, so clients must not see it.
    fn explain<E: ProvideErrorMetadata + StdError + 'static>(&self, error: &SdkError<E>) -> Error {
        warn!(upstream = %self.name, cause = %aws::describe(error), "cannot get an ECR password");
        let is_ours = match error {
            SdkError::ServiceError(answer) => {
                answer.raw().status().is_client_error() && !error.code().is_some_and(|code| code.contains("Throttl"))
            }
            SdkError::DispatchFailure(failure) => !failure.is_io() && !failure.is_timeout(),
            _ => false,
        };
        if is_ours {
            Error::NoLogin("its AWS credentials are missing or were refused; its log has the cause".into())
        } else {
            Error::Unavailable("the ECR API gave no password".into())
        }
    }
}
