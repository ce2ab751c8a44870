{{/* How a pod reaches Redis and NATS. The kubelet puts each password into its URL, so no manifest holds one.
Every name begins with RESCIND_, since those are what `rescind mcp` withholds from the servers that it starts. */}}

{{/* (list $ variable key) */}}
{{- define "rescind.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "rescind.secret" (first .) | quote }}, key: {{ last . }}}
{{- end -}}

{{/* (list $ variable user certSecret) */}}
{{- define "rescind.natsEnv" -}}
{{- $ := first . -}}
{{- $user := index . 2 -}}
{{- $external := $.Values.nats.external -}}
{{- $tls := and $external.addresses $external.tls -}}
{{- $urls := list -}}
{{- $creds := eq (toString $external.auth) "creds" -}}
{{- $form := $creds | ternary "%s://%s%s@%s?creds=/etc/rescind/nats-user/user.creds" "%s://%s%s:$(RESCIND_NATS_PASSWORD)@%s" -}}
{{- range $external.addresses | default (list (printf "%s-nats:4222" (include "rescind.name" $))) -}}
{{- $urls = append $urls (printf $form (empty $tls | ternary "nats" "tls") $external.userPrefix $user .) -}}
{{- end -}}
{{- if not $creds -}}
{{ include "rescind.secretEnv" (list $ "RESCIND_NATS_PASSWORD" (printf "%s-nats-password" $user)) }}
{{ end -}}
- {name: {{ index . 1 }}, value: {{ join "," $urls | quote }}}
{{- if $external.caSecret }}
- {name: RESCIND_NATS_CA, value: /etc/rescind/nats-ca/ca.crt}
{{- end }}
{{- if last . }}
- {name: RESCIND_NATS_CERT, value: /etc/rescind/nats-cert/tls.crt}
- {name: RESCIND_NATS_KEY, value: /etc/rescind/nats-cert/tls.key}
{{- end }}
{{- end -}}

{{/* (list $ user certSecret). JSON: the files that rescind.natsEnv names, for rescind.mounts. */}}
{{- define "rescind.natsFiles" -}}
{{- $ := first . -}}
{{- $files := dict "nats-ca" $.Values.nats.external.caSecret "nats-cert" (last .) -}}
{{- if eq (toString $.Values.nats.external.auth) "creds" -}}
{{- $_ := set $files "nats-user" (dict "name" (include "rescind.secret" $) "key" (printf "%s-nats-creds" (index . 1))) -}}
{{- end -}}
{{- toJson $files -}}
{{- end -}}

{{- define "rescind.redisEnv" -}}
{{- $external := .Values.redis.external -}}
{{- $url := printf "redis://:$(RESCIND_REDIS_PASSWORD)@%s-redis:6379" (include "rescind.name" .) -}}
{{ include "rescind.secretEnv" (list . "RESCIND_REDIS_PASSWORD" "redis-password") }}
{{- if $external.addresses }}
{{- $scheme := print ($external.tls | ternary "rediss" "redis") (eq $external.mode "standalone" | ternary "" (print "+" $external.mode)) }}
{{- $url = printf "%s://%s:$(RESCIND_REDIS_PASSWORD)@%s" $scheme (urlquery $external.username) (join "," $external.addresses) }}
{{- $options := list }}
{{- if eq $external.mode "sentinel" }}
{{- $url = printf "%s/%s" $url $external.sentinelName }}
{{- if $external.sentinelAuth }}
{{- $options = append $options "sentinel_password=$(RESCIND_SENTINEL_PASSWORD)" }}
{{ include "rescind.secretEnv" (list . "RESCIND_SENTINEL_PASSWORD" "redis-sentinel-password") }}
{{- end }}
{{- end }}
{{- if $external.caSecret }}
{{- $options = append $options "ssl_ca_certs=/etc/rescind/redis-ca/ca.crt" }}
{{- end }}
{{- if $external.certSecret }}
{{- $options = append $options "ssl_certfile=/etc/rescind/redis-cert/tls.crt&ssl_keyfile=/etc/rescind/redis-cert/tls.key" }}
{{- end }}
{{- if $options }}
{{- $url = printf "%s?%s" $url (join "&" $options) }}
{{- end }}
{{- end }}
- {name: RESCIND_REDIS_URL, value: {{ $url | quote }}}
{{- end -}}

{{/* An external Redis's ports, between spaces and in order. They are padded, so that they sort as numbers. */}}
{{- define "rescind.redisPorts" -}}
{{- $ports := list -}}
{{- range concat .Values.redis.external.addresses .Values.redis.external.ports -}}
{{- $ports = append $ports (toString . | splitList ":" | last | atoi | printf "%05d") -}}
{{- end -}}
{{- uniq $ports | sortAlpha | join " " -}}
{{- end -}}

{{/* These two take a dict from a folder under /etc/rescind to a Secret's name, which may be empty. */}}
{{- define "rescind.mounts" -}}
- {name: tmp, mountPath: /tmp}
{{- range $folder, $secret := . }}
{{- if $secret }}
- {name: {{ $folder }}, mountPath: /etc/rescind/{{ $folder }}, readOnly: true}
{{- end }}
{{- end }}
{{- end -}}

{{- define "rescind.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- name: {{ $folder }}
  secret:
    {{- if eq $folder "nats-user" }}
    {{- /* This one is a name and a key, since the Secret holds everyone's credentials. */}}
    secretName: {{ $secret.name | quote }}
    items: [{key: {{ $secret.key }}, path: user.creds}]
    {{- else if hasSuffix "-ca" $folder }}
    secretName: {{ $secret | quote }}
    {{- /* An authority's Secret often holds a private key too. */}}
    items: [{key: ca.crt, path: ca.crt}]
    {{- else }}
    secretName: {{ $secret | quote }}
    items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
    {{- end }}
{{- end }}
{{- end }}
{{- end -}}
