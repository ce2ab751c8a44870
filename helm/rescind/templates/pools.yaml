{{- range $component, $pool := include "rescind.pools" . | fromJson }}
{{- /* It may start before the provisioning job has registered its token. */}}
{{- $args := list $pool.role $pool.target "--connect-within" "300" }}
{{- $grace := include "rescind.poolGrace" $pool | int }}
{{- if eq $pool.role "worker" }}
{{- $args = concat $args (list "--concurrency" (int $pool.concurrency | toString) "--stop-window" (int $pool.stopWindowSeconds | toString)) }}
{{- end }}
{{- $url := include "rescind.natsEnv" (list $ "RESCIND_URL" $component $pool.natsCertSecret) }}
{{- $token := include "rescind.secretEnv" (list $ "RESCIND_TOKEN" (print $component "-token")) }}
---
{{ include "rescind.deployment" (dict
  "root" $ "component" $component "values" $pool "image" $pool.image "args" $args "env" (print $url "\n" $token)
  "files" (include "rescind.natsFiles" (list $ $component $pool.natsCertSecret) | fromJson)
  "started" "/startupz" "grace" $grace) }}
{{- if $pool.autoscaling.enabled }}
---
{{ include "rescind.autoscaler" (list $ $component $pool.autoscaling) }}
  metrics:
    - type: External
      external:
        metric:
          name: rescind_pool_tasks
          selector:
            matchLabels: {deployment: {{ include "rescind.name" $ }}-{{ $component }}}
        target: {type: AverageValue, averageValue: {{ int $pool.concurrency | quote }}}
{{- end }}
{{- end }}
