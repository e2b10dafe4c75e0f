//! The standard `OTEL_` variables that the exporter does not read by itself. Each is honoured or refused.

/// The share of runs to trace, or nothing if traces are off.
pub fn share_to_trace(variable: impl Fn(&str) -> Option<String>) -> Result<Option<f64>, String> {
    let word = |name: &str| variable(name).map(|value| value.trim().to_lowercase());
    // The variable for traces overrides the one for all signals.
    let of_otlp = |setting: &str| {
        let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"), format!("OTEL_EXPORTER_OTLP_{setting}")];
        names.into_iter().find_map(|name| Some((word(&name)?, name)))
    };
    let exporter = word("OTEL_TRACES_EXPORTER");
    let is_off = word("OTEL_SDK_DISABLED").as_deref() == Some("true") || exporter.as_deref() == Some("none");
    if is_off || of_otlp("ENDPOINT").is_none() && exporter.as_deref() != Some("otlp") {
        return Ok(None);
    }
    let refusal = |name: &str, remedy: &str| Err(format!("Fanfold cannot follow {name}; {remedy}"));
    if exporter.is_some_and(|exporter| exporter != "otlp") {
        return refusal("OTEL_TRACES_EXPORTER", "set it to `otlp` or `none`");
    }
    if let Some((_, name)) = of_otlp("PROTOCOL").filter(|(protocol, _)| protocol != "http/protobuf") {
        return refusal(&name, "set it to `http/protobuf`, and name the collector's HTTP port, which is usually 4318");
    }
    if let Some((_, name)) = of_otlp("COMPRESSION").filter(|(compression, _)| compression != "none") {
        return refusal(&name, "unset it");
    }
    if let Some((_, name)) = ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"].into_iter().find_map(of_otlp) {
        return refusal(&name, "unset it, and trust the collector's authority in the system's store");
    }
    if word("OTEL_PROPAGATORS").is_some_and(|propagators| !propagators.contains("tracecontext")) {
        return refusal("OTEL_PROPAGATORS", "include `tracecontext`, which is all that it sends");
    }
    // A run is always the root of its trace, so it has no parent to follow.
    match word("OTEL_TRACES_SAMPLER").as_deref().map(|sampler| sampler.trim_start_matches("parentbased_")) {
        None | Some("always_on") => Ok(Some(1.0)),
        Some("always_off") => Ok(None),
        Some("traceidratio") => match word("OTEL_TRACES_SAMPLER_ARG").map_or(Ok(1.0), |share| share.parse()) {
            Ok(share @ 0.0..=1.0) => Ok(Some(share)),
            _ => refusal("OTEL_TRACES_SAMPLER_ARG", "set it to a number from 0 to 1"),
        },
        Some(_) => refusal("OTEL_TRACES_SAMPLER", "set it to `always_on`, `always_off` or `traceidratio`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share(variables: &[(&str, &str)]) -> Result<Option<f64>, String> {
        let all = [variables, &[("EXPORTER_OTLP_ENDPOINT", "http://collector")]].concat();
        share_to_trace(|name| all.iter().find(|(known, _)| name[5..] == **known).map(|(_, value)| value.to_string()))
    }

    #[test]
    fn each_variable_is_honoured_or_refused_by_name() {
        assert_eq!((share(&[]), share_to_trace(|_| None)), (Ok(Some(1.0)), Ok(None)));
        assert_eq!(
            share(&[("TRACES_SAMPLER", "parentbased_traceidratio"), ("TRACES_SAMPLER_ARG", "0.25")]),
            Ok(Some(0.25))
        );
        for off in [("SDK_DISABLED", "TRUE"), ("TRACES_EXPORTER", "none"), ("TRACES_SAMPLER", "always_off")] {
            assert_eq!(share(&[off]), Ok(None));
        }
        for refused in [
            ("EXPORTER_OTLP_PROTOCOL", "grpc"),
            ("EXPORTER_OTLP_TRACES_CERTIFICATE", "ca.pem"),
            ("EXPORTER_OTLP_COMPRESSION", "gzip"),
            ("TRACES_EXPORTER", "zipkin"),
            ("TRACES_SAMPLER", "xray"),
            ("PROPAGATORS", "b3"),
        ] {
            assert!(share(&[refused]).unwrap_err().contains(refused.0));
        }
    }
}
