{{- /* values.schema.json checks each value. Combinations are refused here, where a reason can be given. */}}
{{- $v := .Values }}
{{- $redis := $v.redis.external }}
{{- $nats := $v.nats.external }}
{{- $keep := $v.reconciler.retention }}
{{- $pools := include "rescind.pools" . | fromJson }}
{{- $shared := $v.env | default list }}
{{- $outsiders := false }}
{{- range $v.networkPolicy.clients }}{{ $outsiders = or $outsiders (hasKey . "ipBlock") }}{{ end }}
{{- $refusals := dict
  "image.repository is empty. No image is published: build the Dockerfile, push it, and name it here"
  (not $v.image.repository)
  "an external Redis or NATS would not know a generated password; set credentials.existingSecret"
  (and (or $redis.addresses $nats.addresses) (not $v.credentials.existingSecret))
  "without TLS, the password of an external Redis or NATS and every token can be overheard; turn it on, or set accept.plainText"
  (and (or (and $redis.addresses (not $redis.tls)) (and $nats.addresses (not $nats.tls))) (not $v.accept.plainText))
  "redis.external has a caSecret or a certSecret, which does nothing without addresses and tls"
  (and (or $redis.caSecret $redis.certSecret) (not (and $redis.addresses $redis.tls)))
  "nats.external has a caSecret or a certSecret, which does nothing without addresses and tls"
  (and (or $nats.caSecret $nats.certSecret) (not (and $nats.addresses $nats.tls)))
  "redis.external has a mode or confirmations but no addresses, so a single Redis would be run here instead"
  (and (not $redis.addresses) (or (ne $redis.mode "standalone") (ne (toString $redis.confirmations) "online")))
  "nats.external has a userPrefix but no addresses"
  (and $nats.userPrefix (not $nats.addresses))
  "nats.external.auth is creds but there are no addresses, and the chart's own NATS takes passwords"
  (and (eq (toString $nats.auth) "creds") (not $nats.addresses))
  "redis.external.sentinelName goes with the mode sentinel, and that mode needs it"
  (ne (eq $redis.mode "sentinel") (not (empty $redis.sentinelName)))
  "a standalone Redis has one address; for several, set redis.external.mode"
  (and (eq $redis.mode "standalone") (gt (len $redis.addresses) 1))
  "with redis.external.confirmations 0, a failover can lose an acknowledged cancel; raise it, or set accept.unconfirmedWrites"
  (and (eq (toString $redis.confirmations) "0") (ne $redis.mode "standalone") (not $v.accept.unconfirmedWrites))
  "journal.megabytes is over 70% of nats.storageGi, and NATS would refuse the journal"
  (and (not $nats.addresses) (gt (mul $v.journal.megabytes 10) (mul $v.nats.storageGi 1024 7)))
  "redis.storageGi is under three times redis.maxmemoryMi, and a full disk while the append-only file is rewritten stops cancels"
  (and (not $redis.addresses) (gt (mul $v.redis.maxmemoryMi 3) (mul $v.redis.storageGi 1024)))
  "an Ingress needs ingress.host"
  (and $v.ingress.enabled (not $v.ingress.host))
  "an Ingress without TLS exposes every token; set ingress.tlsSecret, or ingress.tlsElsewhere"
  (and $v.ingress.enabled (not $v.ingress.tlsSecret) (not $v.ingress.tlsElsewhere))
  "a Service outside the cluster without TLS exposes every token; set gate.tlsSecret, or accept.plainText"
  (and (ne $v.service.type "ClusterIP") (not $v.gate.tlsSecret) (not $v.accept.plainText))
  "the NetworkPolicies would keep the Service's outside callers out; name an ipBlock in networkPolicy.clients"
  (and (ne $v.service.type "ClusterIP") $v.networkPolicy.enabled (not $outsiders))
  "reconciler.retention.after removes intents, so it needs either an archiveClaim or discard"
  (and $keep.after (eq (not (empty $keep.archiveClaim)) $keep.discard))
  "the NetworkPolicies would keep Prometheus out; name it in networkPolicy.scrapers"
  (and $v.monitoring.serviceMonitor $v.networkPolicy.enabled (not $v.networkPolicy.scrapers))
  "monitoring.serviceMonitor needs monitoring.tlsConfig to verify a gate that has a tlsSecret"
  (and $v.monitoring.serviceMonitor $v.gate.tlsSecret (not $v.monitoring.tlsConfig))
  "gate.autoscaling is by a share of gate.resources.requests.cpu, which is not set"
  (and $v.gate.autoscaling.enabled (not (($v.gate.resources).requests).cpu))
}}

{{- range $component, $own := merge (dict "gate" $v.gate "reconciler" $v.reconciler) $pools }}
{{- with $own.autoscaling }}
{{- $_ := set $refusals (print $component ": autoscaling.minReplicas is above maxReplicas") (and .enabled (gt (int .minReplicas) (int .maxReplicas))) }}
{{- end }}
{{- range concat $shared ($own.env | default list) }}
{{- if regexMatch "^RESCIND_(URL|TOKEN|REDIS_URL|NATS_URL|ROOT_TOKEN|PREVIOUS_ROOT_TOKEN|(NATS|REDIS|SENTINEL)_PASSWORD)$" .name }}
{{- $_ := set $refusals (printf "%s: env sets %s, which is the chart's to give or withhold" $component .name) true }}
{{- end }}
{{- end }}
{{- $checked := empty $own.role | ternary "redis|nats|trust-redis|replicas|role|http|partitions|journal-megabytes|retain|archive" "http|stop-window|concurrency" }}
{{- range $own.extraArgs }}
{{- if regexMatch (printf "^--(%s)(=|$)" $checked) . }}
{{- $_ := set $refusals (printf "%s: extraArgs has %s, which would get round the chart's checks" $component (splitList "=" . | first)) true }}
{{- end }}
{{- end }}
{{- end }}

{{- $secret := include "rescind.secret" . }}
{{- $name := include "rescind.name" . }}
{{- $keys := compact (list $redis.certSecret $nats.certSecret $v.gate.tlsSecret $v.ingress.tlsSecret) }}
{{- $claims := compact (list (printf "data-%s-redis-0" $name) (printf "data-%s-nats-0" $name) $keep.archiveClaim) }}
{{- $restricted := list "configMap" "csi" "downwardAPI" "emptyDir" "ephemeral" "image" "persistentVolumeClaim" "projected" "secret" }}
{{- $closed := list }}
{{- if and $redis.addresses $v.networkPolicy.enabled }}
{{- range include "rescind.redisPorts" . | splitList " " }}{{ $closed = append $closed (atoi .) }}{{ end }}
{{- end }}
{{- range $component, $pool := $pools }}
{{- $named := list $pool.natsCertSecret }}
{{- range $pool.envFrom }}{{ $named = append $named (.secretRef).name }}{{ end }}
{{- range concat $shared ($pool.env | default list) }}{{ $named = append $named ((.valueFrom).secretKeyRef).name }}{{ end }}
{{- range $pool.volumes }}
{{- $named = append $named (.secret).secretName }}
{{- range (.projected).sources }}{{ $named = append $named (.secret).name }}{{ end }}
{{- end }}
{{- $remote := false }}
{{- range $pool.grants }}{{ $remote = or $remote .remote }}{{ end }}
{{- $own := dict
  "it refers to the Secret that holds the root token and Redis's password; keep its own secrets in another"
  (has $secret $named)
  "a gateway needs grants, and none of them can be remote"
  (and (eq $pool.role "gateway") (or $remote (not $pool.grants)))
  "a gateway cannot start turns"
  (and (eq $pool.role "gateway") $pool.turns)
  "a gateway has no queue to be scaled by"
  (and (eq $pool.role "gateway") $pool.autoscaling.enabled)
  "autoscaling reads a metric that needs monitoring.serviceMonitor and monitoring.rules"
  (and $pool.autoscaling.enabled (not (and $v.monitoring.serviceMonitor $v.monitoring.rules)))
  "restrictEgress does nothing without networkPolicy.enabled"
  (and $pool.restrictEgress (not $v.networkPolicy.enabled))
  "egress does nothing without restrictEgress"
  (and $pool.egress (not $pool.restrictEgress) (not $closed))
  "natsCertSecret does nothing without an external NATS and TLS"
  (and $pool.natsCertSecret (not (and $nats.addresses $nats.tls)))
}}
{{- range $keys }}
{{- $_ := set $own (printf "it would get the private key in %s, which is the control plane's" .) (has . $named) }}
{{- end }}
{{- range $pool.volumes }}
{{- with (.persistentVolumeClaim).claimName }}
{{- $_ := set $own (printf "it mounts the claim %s, and could rewrite the record of what it has done" .) (has . $claims) }}
{{- end }}
{{- range omit . "name" | keys }}
{{- $_ := set $own (printf "the restricted level does not allow a %s volume" .) (not (has . $restricted)) }}
{{- end }}
{{- end }}
{{- range $nats.addresses }}
{{- $port := splitList ":" . | last | atoi }}
{{- $_ := set $own (printf "Redis and NATS share the port %d, so a NetworkPolicy cannot open one and close the other" $port) (has $port $closed) }}
{{- end }}
{{- range $pool.egress }}
{{- $anywhere := empty .to }}
{{- range .to }}{{ with .ipBlock }}{{ $anywhere = or $anywhere (and (hasSuffix "/0" .cidr) (not .except)) }}{{ end }}{{ end }}
{{- range $span := .ports | default (list dict) }}
{{- $low := int ($span.port | default 1) }}
{{- $high := int ($span.endPort | default $span.port | default 65535) }}
{{- range $closed }}
{{- if and $anywhere (eq ($span.protocol | default "TCP") "TCP") (le $low .) (le . $high) }}
{{- $_ := set $own (printf "egress opens Redis's port %d on every host; name the hosts, or other ports" .) true }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- range $reason, $applies := $own }}
{{- $_ := set $refusals (print $component ": " $reason) $applies }}
{{- end }}
{{- end }}

{{- $reasons := list }}
{{- range $reason, $applies := $refusals }}
{{- if $applies }}{{ $reasons = append $reasons $reason }}{{ end }}
{{- end }}
{{- if $reasons }}
{{- fail (print "these values are refused:\n- " (join "\n- " $reasons)) }}
{{- end }}
