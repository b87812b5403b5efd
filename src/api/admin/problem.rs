//! The admin API's errors, and the status that each fault gets.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;

use crate::base::fault::{Classify, Fault};

pub struct Problem(pub StatusCode, pub String);

impl Problem {
    pub fn invalid(cause: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, cause.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

impl<E: Classify> From<E> for Problem {
    fn from(error: E) -> Self {
        let status = match error.fault() {
            Fault::Impossible | Fault::Denied => StatusCode::UNPROCESSABLE_ENTITY,
            Fault::NotFound => StatusCode::NOT_FOUND,
            Fault::Unavailable | Fault::Damaged => StatusCode::SERVICE_UNAVAILABLE,
            Fault::NoAccess | Fault::BadAnswer | Fault::WrongContent => StatusCode::BAD_GATEWAY,
        };
        Self(status, error.to_string())
    }
}
